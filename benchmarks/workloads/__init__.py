"""The races, one file per area. Each has `WORKLOADS`: a name, its function and its usual sizes."""
