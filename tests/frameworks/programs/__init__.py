"""An agent in each framework. Each module's `main(prompt, guarded)` runs it in the current folder, or carries it on."""
