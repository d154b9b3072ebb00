"""The dashboard's routes, a module for each page."""

from service.dashboard.views import access, artifact, artifacts, assets, jobs, overview, playground, recompiles, warm

# The last one also answers whatever the others do not.
ROUTES = [
    route
    for view in (overview, artifacts, artifact, recompiles, jobs, playground, warm, access, assets)
    for route in view.router.routes
]
