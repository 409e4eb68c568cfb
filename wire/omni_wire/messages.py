"""The messages between a head and a replica.

Every change raises PROTOCOL. A peer skips the fields at the end of a struct that it does not know, so a new
last field with a default keeps older peers working. Any other change raises OLDEST_PROTOCOL too.
"""

from typing import Literal

from msgspec import Struct

from omni_pipeline import Chunk, Progress, Prompt, SamplingParams
from omni_pipeline.config.spec import FinishReason, Recovery
from omni_pipeline.settings import Setting

PROTOCOL = 4
"""Version 2 added Hello.protocol, Welcome.protocol, Submit.age_s, Submit.wants_items, Submit.playback,
Failed.code, Ping.may_rest, Ping.has_queue, OtherHeads.are_waiting, OtherHeads.listeners, Logprob.utf8 and
Segment.temperature. It also added Playback and Throughput, which go only to a peer of version 2 or later.

Version 3 added Welcome.voices, Attachment.video, and the parameters in PARAMS_SINCE_3. An older replica would
skip a video or such a parameter, so it is never given a request that has one.

Version 4 added Chunk.words, Chunk.scores, the parameters in PARAMS_SINCE_4, Submit.spooled_samples,
Submit.may_answer_in_json, Progress.preview, Output.wants_audio_from, Output.is_held_up and Done.queued_s.
It also added Submit.cache_salt, Ping.waiting_weight, Ping.needs_version, Ping.accepts_version and
OtherHeads.need_version."""

PARAMS_SINCE_4 = ("word_timestamps", "translate", "mask", "tokenizer_call", "query", "truncate_prompt_tokens")
PARAMS_SINCE_3 = ("voice_sample", "instructions", "task_type", "mm_processor_kwargs")

OLDEST_PROTOCOL = 1
"""The oldest version that can read our frames. Each frame's header holds this number."""

WINDOW = 256 * 1024
"""How much output, by weight, an attempt may send before it must wait for a Credit."""

LARGE_CHUNK = 4 << 20
"""A replica sends chunks of this weight one at a time. A head answers each with a Credit, if only of 0."""

CHUNK_OVERHEAD = 128
"""A chunk's weight is its encoded size plus this, roughly what it takes to hold one in memory."""

CALLER = "<caller>"
"""The name, among an attempt's inputs, of a prompt that the caller streams in pieces."""

RECORDING = "<recording>"
"""The source of a Feed that answers `Output.wants_audio_from`. Its `start` counts samples."""

RECORDING_PART = 1 << 18
"""The most samples in such a Feed."""

STRIKES_FOR_TRIAL = 2
"""A request gets a strike whenever a replica is lost while running it. With this many, it is isolated."""


def may_share_a_replica(strikes: int, other_strikes: int) -> bool:
    """An isolated request shares no replica with another that has strikes, so a crash shows the cause."""
    return not (strikes and other_strikes) or max(strikes, other_strikes) < STRIKES_FOR_TRIAL


class OtherHeads(Struct, frozen=True, array_like=True, gc=False):
    """A replica's load, not counting the live attempts of the head that receives this."""

    load: int = 0
    strikes: int = 0
    """The highest number of strikes among those attempts."""
    are_waiting: bool = True
    """Another head has requests queued for this stage. A version 1 replica does not send this."""
    listeners: int = 0
    """How many of those attempts have a listener that is starting or playing."""
    need_version: bool = False
    """Another head still needs this replica's version."""


class _Message(Struct, frozen=True, array_like=True, gc=False):
    pass


class Hello(_Message, frozen=True, tag=0):
    """Opens a session with the replica that the head believes to be at this address."""

    replica_id: str
    fingerprint: dict[str, str | None]
    heartbeat_s: float
    """How often the head wants to hear from the replica."""
    patience_s: float
    """After a silence this long, the replica takes the head to be gone."""
    settings: dict[str, Setting] = {}
    protocol: int = 1


ListenerState = Literal["waiting", "starting", "playing"]
"""A listener waits until the fleet has the capacity for it, and then starts: its first sound is due."""


class Playback(_Message, frozen=True, tag=24):
    """How urgently the attempt's listener needs more."""

    attempt: int
    state: ListenerState
    lead_s: float
    """The sound that it has been sent, and has not played yet."""
    margin_s: float
    """How much of the lead it takes for this stage's output to become sound."""


class Submit(_Message, frozen=True, tag=1):
    attempt: int
    request_id: str
    prompt: Prompt
    params: SamplingParams
    asked: tuple[str, ...]
    """The parameters that the caller set, as opposed to the stage's defaults."""
    seed: int
    inputs: tuple[str, ...]
    """The stages whose output follows in Feed messages."""
    spoken: bool
    """The prompt has audio, even if it was left out because this stage does not read it."""
    committed: list[Chunk]
    """What earlier attempts produced."""
    strikes: int = 0
    """How many replicas in a row were lost while they ran this request."""
    is_rerun: bool = False
    priority: int = 0
    trace_headers: dict[str, str] | None = None
    may_pin: bool = False
    """Its items go only to other stages, so large ones stay on the replica."""
    checkpoint: bytes | None = None
    age_s: float = 0
    """How long ago the head admitted the request."""
    wants_items: bool = True
    """False if the caller cannot receive items. Large ones that no stage reads are then not sent."""
    playback: Playback | None = None
    """None if no listener depends on the attempt."""
    cache_salt: str | None = None
    """Requests with different salts, which are those of different tenants, share no cached prompt."""
    spooled_samples: int = 0
    """The length of the prompt's audio, if the head has kept it. The attempt asks for one part at a time."""
    may_answer_in_json: bool = False
    """The caller takes this stage's text, so a dict or a list that is its only output is sent as JSON."""


class Feed(_Message, frozen=True, tag=2):
    attempt: int
    source: str
    chunks: list[Chunk]
    last: bool
    start: int = 0
    """The index of the first of these chunks in the source's output."""


class Credit(_Message, frozen=True, tag=3):
    attempt: int
    weight: int


class Abort(_Message, frozen=True, tag=4):
    """Stops an attempt and frees what it pinned. There is no reply: the head has already forgotten it."""

    attempt: int


class Ping(_Message, frozen=True, tag=5):
    sent_at: float
    may_rest: bool = False
    """The replica may skip heartbeats while it has no attempt from this head and nothing to report."""
    has_queue: bool = True
    """This head has requests queued for the stage. A version 1 head does not send this."""
    waiting_weight: float = 0
    """The weights of the tenants that have those requests, added up. 0 from a head that has no tenants."""
    needs_version: bool = True
    """This head has requests that only the replica's version may serve, or may still admit such requests."""
    accepts_version: bool = True
    """The replica may take the place of one of an older version, if there is any."""


class ClearStrikes(_Message, frozen=True, tag=6):
    """The attempt has run without crashing the replica, so its strikes no longer count."""

    attempt: int


class UpdateSettings(_Message, frozen=True, tag=7):
    """The stage's settings have changed."""

    settings: dict[str, Setting]


class Call(_Message, frozen=True, tag=8):
    """Calls one of the stage's control methods. A Result answers it."""

    id: int
    method: str
    arguments: bytes
    """A list, packed as an item."""
    timeout_s: float


class Reserve(_Message, frozen=True, tag=9):
    """Sent before the Submit of an isolated attempt. Reserved or Returned answers it."""

    attempt: int
    strikes: int


class Welcome(_Message, frozen=True, tag=10):
    capacity: int
    recovery: Recovery
    streams_input: bool
    honours: tuple[str, ...]
    revision: str | None
    """The revision of the weights that were loaded. A model name with no pinned revision does not say."""
    unsupported: dict[str, str] = {}
    """The control methods that the stage lacks, each with the reason."""
    protocol: int = 1
    voices: tuple[str, ...] = ()


class Mismatch(_Message, frozen=True, tag=11):
    """The answer to a Hello that was meant for another replica, or another model."""

    reason: str


class Output(Struct, array_like=True, gc=False, tag=12):
    """Chunks are added to it until its frame is sent. With none, it says that the attempt is progressing.

    An item is packed bytes. One whose arrays stay on the replica is a pair: the packed item without
    their content, and where to fetch that.
    """

    attempt: int
    chunks: list[Chunk]
    weight: int
    can_resume: bool = True
    """If false, this attempt's recovery is "restart", whatever its stage's is."""
    pinned: int = 0
    """Payload bytes that the replica has newly pinned. It keeps them after Done, until an Abort."""
    progress: Progress | None = None
    """Its checkpoint is packed as an item."""
    wants_audio_from: int | None = None
    """Asks for the part of a spooled recording that starts at this sample."""
    is_held_up: bool | None = None
    """Whether the attempt waits in the replica behind other requests. None if that has not changed."""


class Usage(Struct, frozen=True, array_like=True, gc=False):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None = None


class Handoff(Struct, frozen=True, gc=False):
    """How many bytes one stage fetched from another over one transport, and how long that took."""

    source: str
    transport: str
    bytes: int
    seconds: float


class Done(_Message, frozen=True, tag=13):
    attempt: int
    finish_reason: FinishReason
    usage: Usage | None
    fetched: tuple[Handoff, ...] = ()
    input_ages: dict[str, float] | None = None
    """Seconds since each input ended on the replica. Any more that the head measures was transit time."""
    queued_s: float = 0
    """How long the attempt waited in the replica behind other requests."""


class Failed(_Message, frozen=True, tag=14):
    attempt: int
    message: str
    callers_fault: bool
    param: str | None
    code: str | None = None
    """The error's code, if it is the caller's fault and says more than "invalid_request"."""


class Returned(_Message, frozen=True, tag=15):
    """The replica will not run the attempt, or not run it further: it is full, or it is leaving."""

    attempt: int
    has_begun: bool = False


class Draining(_Message, frozen=True, tag=16):
    pass


class Goodbye(_Message, frozen=True, tag=17):
    """The replica has ended the session."""

    reason: str


class Pong(_Message, frozen=True, tag=18):
    """Proves that the replica was alive after this time on the head's clock. Other frames may be old."""

    ping_sent_at: float


Status = Literal["ok", "pending", "unsupported", "failed", "timeout"]


class Outcome(Struct, frozen=True, array_like=True, gc=False):
    status: Status
    message: str = ""
    value: bytes | None = None
    """Packed as an item."""


class Result(_Message, frozen=True, tag=19):
    call: int
    outcome: Outcome


class AppliedState(_Message, frozen=True, tag=20):
    """The settings that a replica knows, and how far it has applied them. Each change goes to every head."""

    settings: dict[str, Setting] = {}
    is_settled: bool = True
    """The replica has finished trying to apply all of these settings, and `outcomes` has the results."""
    is_held: bool = False
    """The replica accepts no attempts."""
    loras: dict[str, str] = {}
    """The path that each adapter was loaded from."""
    outcomes: dict[str, Outcome] = {}


class Missing(_Message, frozen=True, tag=21):
    """A payload could not be fetched. The attempt waits to be fed again from this chunk on."""

    attempt: int
    source: str
    chunk: int
    maker: int
    """The attempt that pinned it."""
    reason: str


class Reserved(_Message, frozen=True, tag=22):
    """The replica has no other attempt with strikes, and takes none until this one is over."""

    attempt: int


class Idle(_Message, frozen=True, tag=23):
    """How many of this head's attempts have used up their input, and wait for an earlier stage."""

    count: int


class Throughput(_Message, frozen=True, tag=25):
    """The weight of output that a replica makes in a second of work. Only stages that lead to speech say."""

    rates: tuple[tuple[float, float], ...]
    """Pairs of how many requests worked at once, and their rate together, with the fewest first."""
    alone: float | None
    """The rate of a lone request after its first output."""
    probe: int
    """While more requests at once have always raised the rate, how many to try next. Otherwise 0."""
    recent: tuple[float, float] = (1, 0)
    """Such a pair for the last few seconds of work, however the load changed in them."""


AttemptNews = Output | Done | Failed | Returned | Missing | Reserved
AttemptOrder = Feed | Credit | Abort | ClearStrikes | Playback
ToReplica = AttemptOrder | Hello | Submit | Ping | UpdateSettings | Call | Reserve
ToHead = (
    AttemptNews | Welcome | Mismatch | Draining | Goodbye | Pong | Result | AppliedState | Idle | Throughput
)
