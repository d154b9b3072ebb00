"""The dashboard's routes, with a module for each page."""

from service.dashboard.views import access, artifact, artifacts, assets, jobs, overview, playground, recompiles, warm

# `assets` must come last, because it also answers every URL that no other view matches.
ROUTES = [
    route
    for view in (overview, artifacts, artifact, recompiles, jobs, playground, warm, access, assets)
    for route in view.router.routes
]
