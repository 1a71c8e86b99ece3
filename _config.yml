title: Shardwise
author: The Shardwise authors
copyright: "2026"
logo: book/_static/logo.svg
only_build_toc_files: true
exclude_patterns: [".*", _build, benchmarks, dist, src, tests, "**.ipynb_checkpoints"]

execute:
  # The chapters hold their outputs: `make notebooks` writes them and `make test` checks them.
  execute_notebooks: "off"

html:
  favicon: book/_static/logo.svg

parse:
  myst_enable_extensions: [dollarmath, colon_fence, deflist]

sphinx:
  recursive_update: true # or the theme options below would replace the launch buttons
  extra_extensions: [sphinx.ext.autodoc, sphinx.ext.napoleon]
  local_extensions: { mathml: scripts, site_data: scripts }
  config:
    myst_heading_anchors: 3
    default_role: literal # docstrings put code in single backticks
    add_module_names: false
    napoleon_use_ivar: true
    autodoc_typehints: none # the docstrings give the types in words
    html_math_renderer: mathml # scripts/mathml.py
    html_static_path: [book/_static]
    html_css_files: [shardwise.css]
    html_js_files: [download.js, tables.js]
    copybutton_exclude: .gp, .go # the prompts and the output of a docstring's example
    html_theme_options:
      logo: { text: Shardwise }
      navbar_persistent: [] # mends the phone menu and a doubled search bar

# `make stamp` writes the rest of this file.
repository: { url: "" }
