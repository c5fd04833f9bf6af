"""The control commands of `ssh cli@HOST`. They are made from `hopd.api.table`, and `text` words their replies."""
