site_name: convexa
site_dir: build/site
strict: true
theme: readthedocs
validation: { omitted_files: warn, anchors: warn }

nav:
  - index.md
  - choosing.md
  - programs.md
  - cones.md
  - descent.md
  - linear-algebra.md
  - projections.md
  - models.md
  - cvxpy.md
  - derivatives.md
  - failures.md
  - scale.md
  - moving.md
  - benchmarks.md
  - architecture.md
  - reference.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            filters: public
