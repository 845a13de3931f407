site_name: errbar
site_description: Bayesian neural networks with error bars you can check
theme: readthedocs

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            inherited_members: true
            members_order: source
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
            docstring_options:
              warn_unknown_params: false

validation:
  anchors: warn
  omitted_files: warn

nav:
  - A tour: index.md
  - Which method to choose: choosing.md
  - Using errbar:
      - tables.md
      - estimators.md
      - targets.md
      - predictive.md
      - study.md
      - pytorch.md
      - training.md
      - pytorch-outputs.md
  - From predictions to decisions:
      - explain.md
      - suggest.md
      - export.md
  - Methods:
      - methods/auto.md
      - methods/pbp.md
      - methods/laplace.md
      - methods/renyi.md
      - methods/pvi.md
      - methods/ivon.md
      - methods/swag.md
      - methods/map.md
      - methods/dropout.md
      - methods/ensemble.md
      - methods/hmc.md
      - methods/langevin.md
  - Reference:
      - command.md
      - api.md
      - model-file.md
      - limits.md
      - benchmarks.md
      - architecture.md
