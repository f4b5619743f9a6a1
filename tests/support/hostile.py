"""A model whose names would break any file that took them for markup."""

MODULE = "<script>document.title='run'</script> | \"x\"/../é 名"
OUTPUT = 'a "b" <b>c</b>/d: 名 {{e}} \\'
SOURCE = f"""
def load_model(): return {{{MODULE!r}: nn.Linear(4, 2).eval()}}
def run(model, x): return {{{OUTPUT!r}: model[{MODULE!r}](x)}}
def sample_inputs(): return [torch.randn(2, 4)]
"""
