"""The pieces of code that programs are made of.

`h` is a float tensor [rows, length, WIDTH], `keep` a mask [rows, length], and `{n}` a small number. Steps whose result
jumps, such as floor or argmax, read only the raw inputs: on a computed float, rounding would decide them.
"""

# The members of a module, and the body of its `forward(self, h, keep)`.
BLOCKS = (
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return h + torch.tanh(self.a(h))"),
    ("self.a, self.b = nn.Linear(WIDTH, 2 * {n}), nn.Linear({n}, WIDTH)", "return self.b(F.glu(self.a(h)))"),
    ("self.a = nn.Linear(WIDTH, 2 * WIDTH)", "u, v = self.a(h).chunk(2, -1)\nreturn F.silu(u) * v.sigmoid()"),
    ("self.a = nn.LayerNorm(WIDTH)", "return self.a(h + torch.arange(WIDTH))"),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return self.a(h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-9))"),
    ("self.a = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)", "return F.relu(self.a(h.transpose(1, 2))).transpose(1, 2)"),
    (
        "self.a, self.b = nn.Conv1d(WIDTH, WIDTH, {n}), nn.BatchNorm1d(WIDTH)",
        "return self.b(self.a(F.pad(h.mT, ({n} - 1, 0), mode='replicate'))).mT",
    ),
    (
        "self.a = nn.Linear(WIDTH, WIDTH)",
        "scores = (self.a(h) @ h.mT).masked_fill(~keep.bool()[:, None], float('-inf'))\n"
        "return F.relu(scores.softmax(-1) @ h)",
    ),
    (
        "self.a = nn.Linear(WIDTH, WIDTH)",
        "scores = self.a(h) @ h.mT + (1.0 - keep.long())[:, None] * -1e9\nreturn scores.softmax(-1) @ h",
    ),
    (
        "self.a = nn.Linear(WIDTH, WIDTH)",
        "q = self.a(h)[:, None]\n"
        "return F.scaled_dot_product_attention(q, q, h[:, None], keep.bool()[:, None, None])[:, 0]",
    ),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return F.scaled_dot_product_attention(self.a(h), h, h, is_causal=True)"),
    ("self.a = nn.GRU(WIDTH, WIDTH, batch_first=True)", "return self.a(h)[0]"),
    ("self.a = nn.Embedding(40, WIDTH)", "return h + self.a(torch.arange(h.shape[1]))"),
    ("self.a = nn.Embedding(48, WIDTH)", "return h + self.a(keep.long().cumsum(1))"),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return self.a(h.roll({n}, 1)) - h.flip(1)"),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return self.a(h).cumsum(1) / torch.arange(1, h.shape[1] + 1)[:, None]"),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return self.a(h).sort(1).values"),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return torch.log(self.a(h * 4).softmax(-1) + 1e-9) / 8"),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return self.a(h / keep.sum(1)[:, None, None]).clamp(-2, 2)"),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "out = self.a(h)\nout[:, 0] += 1\nout[~keep.bool()] = 0\nreturn out"),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return self.a(h - h.mean(0, keepdim=True))"),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return self.a(h.flatten(0, 1)).relu().view(h.shape)"),
    (
        "self.a = nn.Linear(WIDTH, WIDTH)",
        "short = F.avg_pool1d(self.a(h).mT, {n}, ceil_mode=True)\nreturn F.interpolate(short, size=h.shape[1]).mT",
    ),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return F.max_pool1d(F.pad(self.a(h).mT, (1, 1)), 3, 1).mT"),
    (
        "self.a = nn.Linear(WIDTH, WIDTH)",
        "return h + self.a(h[:, : math.ceil(h.shape[1] * 0.3)]).mean(1, keepdim=True)",
    ),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return self.a(h) if h.shape[1] % {n} else -self.a(h)"),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return self.a(h) if keep.all() else h * 0.5"),
    (
        "self.a, self.table = nn.Linear(WIDTH, WIDTH), torch.zeros(0)",
        "if len(self.table) < h.shape[1]:\n    self.table = torch.arange(h.shape[1] * 2).sin()\n"
        "return self.a(h) + self.table[: h.shape[1], None]",
    ),
    ("self.a, self.calls = nn.Linear(WIDTH, WIDTH), 0", "self.calls += 1\nreturn self.a(h)"),
    ("self.a = nn.Linear(WIDTH, WIDTH)", "return self.a(torch.from_numpy(h.detach().numpy().clip(-1, 1)))"),
)

# How the program calls `{block}`, and perhaps `{other}`.
STATEMENTS = (
    *["h = {block}(h, keep)"] * 5,
    "h = h + {block}(h, keep) * 0.5",
    "for _ in range({n}):\n    h = {block}(h, keep).tanh()",
    "for _ in range(h.shape[1] % 3):\n    h = {block}(h, keep).tanh()",
    "for _ in range(int(keep[0].sum()) % 3):\n    h = {block}(h, keep).tanh()",
    "h = {block}(h, keep) if h.shape[1] > 4 * {n} else {other}(h, keep)",
    "h = {block}(h, keep) if h.shape[0] != {n} else {other}(h, keep)",
    "h = {block}(h, keep) if x.max() < 5 else {other}(h, keep)",
    "h = torch.where(x[:, :1, :1] > 0, {block}(h, keep), {other}(h, keep))",
    "h = torch.cat([{block}(row[None], flags[None]) for row, flags in zip(h, keep)])",
    "self.gain = 2.0 if ids[0, 0] % 2 else 0.5\nh = {block}(h, keep) * self.gain",
)

OUTPUTS = (
    "h",
    "h[:, -1]",
    "h.amax(1)",
    "h.logsumexp(1)",
    "h.sum((1, 2))",
    "h.topk(1, dim=1).values",
    "(h * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)",
    "h[torch.arange(len(h)), keep.long().sum(1) - 1]",
    "h.masked_fill(~keep.bool()[..., None], float('-inf')).amax(1)",
    "F.normalize(h.mean(1), dim=-1)",
    "h.double().square().mean(1)",
)

EXTRA_OUTPUTS = (
    "(x // 0.1).long()",
    "x % 0.3",
    "torch.atan2(x[..., 0], x[..., -1])",
    "x.argmax(1)",
    "x.round().to(torch.int32)",
    "(x > 0).any(-1)",
    "(x / x.sum(1, keepdim=True).round()).amin(1)",
    "ids.long() * 2654435761 % 1000003",
    "ids.long().sum(1) // keep.long().sum(1)",
    "ids.sort(dim=1, stable=True).indices",
    "F.one_hot(ids.long() % {n}, {n}).sum(1)",
    "ids.long().cumsum(1) * keep.long()",
)
