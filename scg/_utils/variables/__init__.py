"""What black boxes read by name, such as a module's globals, which a pickle of their functions leaves behind."""
