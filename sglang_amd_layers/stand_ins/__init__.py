"""What takes the place of the libraries and compilers that SGLang expects and a machine lacks."""
