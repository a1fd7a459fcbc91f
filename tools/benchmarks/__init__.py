"""The benchmark. A group is a module whose `cases(context)` yields `harness.Case`s; `main.GROUPS` lists them."""
