site_name: Headwater
site_description: Find the hidden sources behind data, and how far to trust them.
use_directory_urls: false  # so that site/ also opens from disk

theme:
  name: material
  font: false  # the default fonts come from another host
  icon: {logo: material/waves}
  palette: {primary: blue grey, accent: teal}
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [style.css]

nav:
  - Home: index.md
  - Separate:
      [methods.md, separating.md, audit.md, eeg.md, rooms.md, embeddings.md, nonlinear.md,
       multi-view.md, autoencoders.md]
  - Measure: [measuring.md, comparing.md]
  - Causes: [discovery.md, causal.md, coarsening.md, networks.md]
  - Reference: [running.md, files.md, problem-format.md, model-format.md, benchmarks.md]
  - API: [api/headwater.md, api/measure.md, api/causal.md, api/datasets.md, api/plot.md]
  - Contributing: architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warnings: false}  # related parameters share one entry
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            filters:
              - "!^_"
              # the separators' contract
              - "!^(assumptions|by_view|centre_on|contribution|describe|identified|mixed|read|rebuilt|refit|restore|sample_shape|state|unmixed|view)$"
