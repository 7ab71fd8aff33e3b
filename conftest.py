pytest_plugins = ["quantbench.plugin"]
