"""What a request may ask for, so that none takes unbounded time or memory."""

BODY_BYTES = 2**20
SOURCES = 64  # in a request
CHARACTERS = 20_000  # of a source, a target or a template
OUTPUTS = 256  # of a request or a batch: sources times samples or beams
BEAMS = 16
QUEUE = 1024  # outputs that wait or are under way
STALLED_SECONDS = 10  # that a client has to send a request, or to take its answer
DRAINING_SECONDS = 300  # for which a stopping server goes on with what it has accepted
