"""A comparison's report: one page, with its tables beside it as JSON, Markdown and LaTeX."""
