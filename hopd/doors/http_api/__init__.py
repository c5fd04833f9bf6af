"""The HTTP API, at /api/v1. Its routes and its OpenAPI description are made from `hopd.api.table`."""
