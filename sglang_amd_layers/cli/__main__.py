from .main import app

app(prog_name="sglang-amd")
