"""What every page shares: its route's checks, the sign-in session, and the rendering of templates."""
