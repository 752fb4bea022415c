"""HTTP. `app` hands each request to `request/`, which identifies it through `auth/`. `styles/` or `admin/` answers."""
