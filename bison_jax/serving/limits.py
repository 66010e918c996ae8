"""These limits keep a request from taking unbounded time or memory."""

MAX_BODY_BYTES = 2**20
MAX_TEXTS = 64  # in a list of a request: its sources, messages or stop texts
MAX_CHARACTERS = 20_000  # of a source, a target or a template
MAX_OUTPUTS = 256  # of a request or a batch: sources times samples or beams
MAX_PIECES = 1024  # of a request: the pieces that its sources are read in, times samples or beams
MAX_BEAMS = 16
MAX_QUEUED_OUTPUTS = 1024  # that wait or are under way
MAX_FALLBACK_REQUESTS = 64  # that are under way at once
STALLED_SECONDS = 10  # that a client has to send a request, or to take its answer
DRAINING_SECONDS = 300  # for which a stopping server goes on with what it has accepted
