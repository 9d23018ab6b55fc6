site_name: jaxpure
site_description: Diffusion-based adversarial purification in JAX and Flax
site_dir: build/manual
strict: true
use_directory_urls: false # so that the pages also work when opened as files
exclude_docs: /hooks/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

hooks:
  - docs/hooks/reference.py
  - docs/hooks/repository_files.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # the anchors that GitHub makes

nav:
  - Get started:
      - README.md
      - tutorial.md
  - How-to guides:
      - evaluate.md
      - own-methods.md
      - pytorch.md
      - tables.md
      - models.md
      - data.md
      - training.md
      - certify.md
      - studies.md
      - accelerators.md
      - python.md
  - Reference:
      - commands.md
      - api.md
      - purifiers.md
      - attacks.md
      - threat-models.md
      - protocol.md
      - formats.md
      - guarantees.md
      - glossary.md
      - repository/CHANGELOG.md
  - Method and results:
      - auto.md
      - guesses.md
      - methods.md
      - sensitivity.md
      - audit.md
      - robustness-results.md
      - results.md
      - performance.md
  - Development:
      - repository/CONTRIBUTING.md
      - architecture.md
