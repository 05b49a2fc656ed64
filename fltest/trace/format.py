"""What a trace holds, in format 2. See docs/traces.md.

A trace is a graph of model versions. A *call* gives a client a message and gets one back, and an *aggregation* makes a
new model of some calls. A message has named records, such as `model` and `extras`, and a record names each of its
tensors by a key. Equal records have the same keys, so a model is the same version wherever it appears.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fltest._base.rounds import ClientId, Recovered, ReplyStatus, TrainingGap

TRACE_VERSION = 2
HEADER_FILE, END_FILE, ROUND_PREFIX = "trace.json", "end.json", "round_"
MODEL, EXTRAS = "model", "extras"  # the records that the checks read
SERVER = "the server"  # in place of a client, where a loop evaluates

Dtype = Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16)$")]
Keys = dict[str, str]  # a record: for each tensor's name, the key under which it is stored
# `train` and `evaluate` are as the server saw them, and `own_…` as the client's own code did, inside its mods.
# `seen` is what the server got in place of a reply.
# `unmasked` is a reply before secure aggregation, after which the strategy gets only the mean of all.
CallKind = Literal["train", "evaluate", "own_train", "own_evaluate", "own_query", "seen", "unmasked"]


class Entry(BaseModel):
    """The base of a trace's JSON files."""

    model_config = ConfigDict(defer_build=True, strict=True, ser_json_inf_nan="constants")


class Definition(Entry):
    """A strategy by its name, or a user's formula as `file.py:name`. A formula is never loaded from a trace."""

    name: str
    params: dict[str, Any] = {}

    @classmethod
    def of(cls, choice: Any) -> "Definition":
        """Return the one that a config's `strategy` names."""
        return cls(name=choice.name, params=dict(choice.params))


class Claim(Entry):
    """What privacy code says that it does. Unless `is_exact`, that is read from its names and its variables."""

    place: str
    clips: bool = False
    adds_noise: bool = False
    clip_norm: float | None = None
    element_limit: float | None = None
    deviation: float | None = None
    multiplier: float | None = None  # the deviation over the clipping norm
    epsilon: float | None = None  # of one round
    delta: float | None = None
    is_laplace: bool = False
    selection: tuple[float, int, float] | None = None  # a sparse vector's ε, its number of values, and their ε
    is_exact: bool = False
    is_per_tensor: bool = False  # the norm is that of each tensor
    takes_reply_for_update: bool = False  # even if that is a whole model
    may_only_watch: bool = False  # its code reads the norm, and shows no sign of scaling anything to it


class Server(Entry):
    """What is known of whoever aggregates. The defaults describe a server that claims to run FedAvg."""

    place: str | None = None  # its class, after its file if that is the user's
    parent: str | None = None  # the framework's class that it is or extends, as in "Flower's FedAvg"
    backend: str | None = None  # whose known findings apply to that class
    definition: Definition | None = Definition(name="fedavg")
    claims_definition: bool = True  # otherwise the definition is only that of the class which it extends
    is_built_in: bool = False  # the framework's own code aggregates
    sends_global_model: bool = True  # no code of the user's chooses what each client gets
    clients_clip: bool = False  # so it is no news that the server had nothing to clip
    claim: Claim | None = None  # of privacy
    trainable: list[str] | None = None
    is_recovered: bool = False  # the federation was recovered from a script's hooks, and has no messages
    is_asynchronous: bool = False  # in every round, so a client's model may be any earlier one
    run: int = 0  # counts the strategies that an app runs one after another

    def written(self) -> str | dict[str, Any]:
        """Return it as a run's `strategy`: the definition that it claims, or else its class."""
        if not (self.claims_definition and self.definition):
            return str(self.place).rpartition(", ")[2]
        return self.definition.model_dump() if self.definition.params else self.definition.name


class Header(Entry):
    """`trace.json`. What is None is not known, and so not checked."""

    format_version: int = TRACE_VERSION
    dtypes: dict[str, Dtype]
    initial: Keys = {}
    server: Server = Server()
    trainable: list[str] | None = None  # the tensors that a server optimizer steps
    clients: list[ClientId] | None = None  # all of them; a round that names no draw has each
    clients_per_round: int | None = None  # the size of a draw
    evaluates: bool = False  # every client evaluates each new model, and the server reports each metric's mean
    rounds: int | None = None  # how many there must be
    settings: dict[str, float | str] = {}  # what every client is to be told
    settings_may_change: bool = False  # the server is a user's, and may choose others
    has_own_clients: bool = False  # they are FLTest's, so there is nothing to find inside them


class CallEntry(Entry):
    """`round_<n>/call_<anything>.json`: one call of a client."""

    client: ClientId
    kind: CallKind = "train"
    given: dict[str, Keys] = {}
    sent: dict[str, Keys] = {}
    weight: float | None = None
    status: ReplyStatus = "ok"  # `failed` if it sent nothing, or `malformed`
    node: str | None = None  # the framework's own name for the client
    told: dict[str, int | float | str] = {}  # the `round` and the settings that reached it
    metrics: dict[str, float] = {}  # of an evaluation
    state: tuple[str, str] = ("", "")  # digests of what it found kept, and of what it left
    training: list[TrainingGap] = []  # how far a framework's trainer was from FLTest's
    evaluated: str = ""  # the digest of the model that an evaluation was given, in the model's own types
    place: str | None = None  # the file and the function that answered
    action: str = ""  # the type of the message, where a client has several functions of one kind
    model_name: str = ""  # the app's own name for the record `model`
    is_model_guessed: bool = False  # another record fits as well
    values: list[str] = []  # the given records that were no arrays, but bytes, a list or a text
    claim: Claim | None = None  # of the mods or filters that the reply then went through
    was_update: bool = False  # it sent a difference, to which the model that it was given has been added
    staleness: Annotated[int, Field(ge=0)] | None = None  # aggregations between the call and the one that it went into
    to: ClientId | None = None  # the tier that got the reply in the server's place
    definition: Definition | None = None  # by which a tier has made this reply; None is FedAvg
    turn: int = 0  # a reply that arrived later has a larger one
    seconds: float = 0.0  # spent on recording


class Aggregation(Entry):
    """`round_<n>/aggregation.json`. It is made once it has `after`, or says why that is `unseen`."""

    before: Keys | None = None  # None is the last aggregation's `after`
    after: Keys | None = None
    calls: list[
        Annotated[str, Field(pattern=r"^\d+/")]
    ] = []  # those that went in; the calls in its own folder count too
    unseen: str | None = None
    has_formula: bool = True  # false if the federation is of a kind that no definition describes
    is_delegated: bool = False  # the user's class had its parent aggregate the replies, and kept the result
    masking: dict[str, int | float] = {}  # the parameters of secure aggregation
    server: Server | None = None  # None is the header's
    drawn: list[ClientId] | None = None  # the clients that were to train
    sampled: list[ClientId] | None = None  # those that the framework's sampler chose
    excluded: list[ClientId] = []  # those that a defense turned away
    modified_inputs: bool = False
    reported: dict[str, float] = {}  # the server's aggregate of the evaluations
    reporter: str | None = None  # the code that made it
    recovered: Recovered | None = None  # what the hooks on a plain script saw beside the models
    is_asynchronous: bool = False  # the server did not wait for all clients that were training
    uncalled: list[ClientId] = []  # the clients that the server has sent nothing so far


class End(Entry):
    """`end.json`: the last aggregation, so that a trace which was cut short is known, and the run's error if any."""

    last: int | None
    is_final: bool = False  # the run is over, so the calls of a later round were never aggregated
    error: str | None = None
