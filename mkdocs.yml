site_name: jaxenv
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - The suite: [tasks.md, baselines.md]
  - Systems: [coding.md, hevc.md, models.md, coloring.md, segmenting.md, agents.md, hierarchy.md, world-model.md, model-based.md]
  - Guides: [your-data.md, training.md, extending.md, scaling.md]
  - Reference: [glossary.md, benchmarks.md, formats.md, architecture.md, api.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            inherited_members: true
            heading_level: 2
            docstring_options:
              warnings: false
