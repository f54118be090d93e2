"""Starting an SGLang server and talking to it: its flags, defaults and keys."""
