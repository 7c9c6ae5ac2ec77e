site_name: jspikeslab
site_description: Exact, fast Bayesian variable selection in JAX
site_dir: build/site
strict: true
watch: [CHANGELOG.md, jspikeslab]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.indexes, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - User guide:
      - guide/fitting.md
      - guide/inputs.md
      - guide/priors.md
      - guide/groups.md
      - guide/results.md
      - guide/binomial.md
      - guide/likelihoods.md
      - guide/clusters.md
      - guide/missing.md
      - guide/penalized.md
      - guide/summary-statistics.md
      - guide/command-line.md
      - guide/studies.md
      - guide/theory.md
      - guide/jax.md
      - guide/sklearn.md
      - guide/storage.md
      - guide/migrating.md
      - guide/sampler.md
  - Validation:
      - validation/index.md
      - validation/exactness.md
      - validation/groups.md
      - validation/modes.md
      - validation/calibration.md
      - validation/summary-statistics.md
      - validation/slab-scale.md
      - validation/benchmarks.md
      - validation/likelihoods.md
      - validation/clusters.md
      - validation/missing.md
      - validation/penalized.md
      - validation/contraction.md
      - validation/diagnostics.md
  - API reference:
      - reference/index.md
      - reference/fitting.md
      - reference/priors.md
      - reference/results.md
      - reference/penalized.md
      - reference/jax.md
      - reference/studies.md
      - reference/diagnostics.md
      - reference/sklearn.md
  - Changelog: changelog.md
