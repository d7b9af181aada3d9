from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Message(_message.Message):
    __slots__ = ("hello", "client_ids", "ready", "begin", "progress", "result", "failure", "started", "welcome", "admit", "work", "relayed", "fetch", "store_entry", "linked", "client_state", "chunk")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    CLIENT_IDS_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    BEGIN_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    ADMIT_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    RELAYED_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    STORE_ENTRY_FIELD_NUMBER: _ClassVar[int]
    LINKED_FIELD_NUMBER: _ClassVar[int]
    CLIENT_STATE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    client_ids: ClientIds
    ready: Ready
    begin: Begin
    progress: Progress
    result: Result
    failure: Failure
    started: Started
    welcome: Welcome
    admit: Admit
    work: Work
    relayed: Relayed
    fetch: Fetch
    store_entry: StoreEntry
    linked: Linked
    client_state: ClientState
    chunk: bytes
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., client_ids: _Optional[_Union[ClientIds, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., begin: _Optional[_Union[Begin, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., started: _Optional[_Union[Started, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., admit: _Optional[_Union[Admit, _Mapping]] = ..., work: _Optional[_Union[Work, _Mapping]] = ..., relayed: _Optional[_Union[Relayed, _Mapping]] = ..., fetch: _Optional[_Union[Fetch, _Mapping]] = ..., store_entry: _Optional[_Union[StoreEntry, _Mapping]] = ..., linked: _Optional[_Union[Linked, _Mapping]] = ..., client_state: _Optional[_Union[ClientState, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "name", "pid", "offer")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    name: str
    pid: int
    offer: str
    def __init__(self, protocol: _Optional[int] = ..., name: _Optional[str] = ..., pid: _Optional[int] = ..., offer: _Optional[str] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("settings", "start_digest", "run")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    START_DIGEST_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    settings: str
    start_digest: str
    run: str
    def __init__(self, settings: _Optional[str] = ..., start_digest: _Optional[str] = ..., run: _Optional[str] = ...) -> None: ...

class ClientIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("fingerprint", "sizes", "platform", "gpu", "validates", "started", "task", "sharded", "code", "data_digest", "tests_own_models")
    class Described(_message.Message):
        __slots__ = ("name", "description")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
        name: str
        description: str
        def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ...) -> None: ...
    class CodeEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    PLATFORM_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    VALIDATES_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    SHARDED_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    DATA_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TESTS_OWN_MODELS_FIELD_NUMBER: _ClassVar[int]
    fingerprint: _containers.RepeatedCompositeFieldContainer[Ready.Described]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    platform: str
    gpu: str
    validates: bool
    started: bool
    task: str
    sharded: bool
    code: _containers.ScalarMap[str, str]
    data_digest: _containers.RepeatedScalarFieldContainer[str]
    tests_own_models: bool
    def __init__(self, fingerprint: _Optional[_Iterable[_Union[Ready.Described, _Mapping]]] = ..., sizes: _Optional[_Iterable[int]] = ..., platform: _Optional[str] = ..., gpu: _Optional[str] = ..., validates: bool = ..., started: bool = ..., task: _Optional[str] = ..., sharded: bool = ..., code: _Optional[_Mapping[str, str]] = ..., data_digest: _Optional[_Iterable[str]] = ..., tests_own_models: bool = ...) -> None: ...

class Admit(_message.Message):
    __slots__ = ("transport", "session", "start", "warnings", "link_key", "in_the_clear", "try_lockstep", "relay")
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    LINK_KEY_FIELD_NUMBER: _ClassVar[int]
    IN_THE_CLEAR_FIELD_NUMBER: _ClassVar[int]
    TRY_LOCKSTEP_FIELD_NUMBER: _ClassVar[int]
    RELAY_FIELD_NUMBER: _ClassVar[int]
    transport: str
    session: int
    start: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    link_key: bytes
    in_the_clear: bool
    try_lockstep: bool
    relay: bool
    def __init__(self, transport: _Optional[str] = ..., session: _Optional[int] = ..., start: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., warnings: _Optional[_Iterable[str]] = ..., link_key: _Optional[bytes] = ..., in_the_clear: bool = ..., try_lockstep: bool = ..., relay: bool = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class StoreEntry(_message.Message):
    __slots__ = ("key", "value")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: bytes
    def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...

class Linked(_message.Message):
    __slots__ = ("address", "error")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    address: str
    error: str
    def __init__(self, address: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class Started(_message.Message):
    __slots__ = ("holds", "group_width", "contact")
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    GROUP_WIDTH_FIELD_NUMBER: _ClassVar[int]
    CONTACT_FIELD_NUMBER: _ClassVar[int]
    holds: str
    group_width: int
    contact: Contact
    def __init__(self, holds: _Optional[str] = ..., group_width: _Optional[int] = ..., contact: _Optional[_Union[Contact, _Mapping]] = ...) -> None: ...

class Work(_message.Message):
    __slots__ = ("kind", "round", "clients", "shard", "announce", "broadcast", "more", "batched", "bundles", "merge", "enclosed", "step", "hold_as", "keep", "gather", "messages")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TRAIN: _ClassVar[Work.Kind]
        TEST: _ClassVar[Work.Kind]
        VALIDATION: _ClassVar[Work.Kind]
        COUNT: _ClassVar[Work.Kind]
        PERSONAL: _ClassVar[Work.Kind]
        STATS: _ClassVar[Work.Kind]
        TESTS: _ClassVar[Work.Kind]
        PERSONAL_TEST: _ClassVar[Work.Kind]
        HOLDOUT: _ClassVar[Work.Kind]
        SUM: _ClassVar[Work.Kind]
    TRAIN: Work.Kind
    TEST: Work.Kind
    VALIDATION: Work.Kind
    COUNT: Work.Kind
    PERSONAL: Work.Kind
    STATS: Work.Kind
    TESTS: Work.Kind
    PERSONAL_TEST: Work.Kind
    HOLDOUT: Work.Kind
    SUM: Work.Kind
    class Broadcast(_message.Message):
        __slots__ = ("tensors", "steps", "checksum", "offer_as", "source", "source_name", "digest")
        TENSORS_FIELD_NUMBER: _ClassVar[int]
        STEPS_FIELD_NUMBER: _ClassVar[int]
        CHECKSUM_FIELD_NUMBER: _ClassVar[int]
        OFFER_AS_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        SOURCE_NAME_FIELD_NUMBER: _ClassVar[int]
        DIGEST_FIELD_NUMBER: _ClassVar[int]
        tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
        steps: int
        checksum: str
        offer_as: str
        source: Peer
        source_name: str
        digest: bytes
        def __init__(self, tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., steps: _Optional[int] = ..., checksum: _Optional[str] = ..., offer_as: _Optional[str] = ..., source: _Optional[_Union[Peer, _Mapping]] = ..., source_name: _Optional[str] = ..., digest: _Optional[bytes] = ...) -> None: ...
    KIND_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    ANNOUNCE_FIELD_NUMBER: _ClassVar[int]
    BROADCAST_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    BATCHED_FIELD_NUMBER: _ClassVar[int]
    BUNDLES_FIELD_NUMBER: _ClassVar[int]
    MERGE_FIELD_NUMBER: _ClassVar[int]
    ENCLOSED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    HOLD_AS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    GATHER_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    kind: Work.Kind
    round: int
    clients: _containers.RepeatedScalarFieldContainer[str]
    shard: int
    announce: bool
    broadcast: Work.Broadcast
    more: _containers.RepeatedCompositeFieldContainer[Work]
    batched: bool
    bundles: bool
    merge: bool
    enclosed: bytes
    step: bytes
    hold_as: str
    keep: _containers.RepeatedScalarFieldContainer[str]
    gather: Fetch
    messages: bool
    def __init__(self, kind: _Optional[_Union[Work.Kind, str]] = ..., round: _Optional[int] = ..., clients: _Optional[_Iterable[str]] = ..., shard: _Optional[int] = ..., announce: bool = ..., broadcast: _Optional[_Union[Work.Broadcast, _Mapping]] = ..., more: _Optional[_Iterable[_Union[Work, _Mapping]]] = ..., batched: bool = ..., bundles: bool = ..., merge: bool = ..., enclosed: _Optional[bytes] = ..., step: _Optional[bytes] = ..., hold_as: _Optional[str] = ..., keep: _Optional[_Iterable[str]] = ..., gather: _Optional[_Union[Fetch, _Mapping]] = ..., messages: bool = ...) -> None: ...

class Begin(_message.Message):
    __slots__ = ("client",)
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    client: str
    def __init__(self, client: _Optional[str] = ...) -> None: ...

class ClientState(_message.Message):
    __slots__ = ("client", "tensors", "kept", "more", "none")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    NONE_FIELD_NUMBER: _ClassVar[int]
    client: str
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    kept: _containers.RepeatedScalarFieldContainer[str]
    more: _containers.RepeatedCompositeFieldContainer[ClientState]
    none: bool
    def __init__(self, client: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., kept: _Optional[_Iterable[str]] = ..., more: _Optional[_Iterable[_Union[ClientState, _Mapping]]] = ..., none: bool = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("client", "step", "loss")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    client: str
    step: int
    loss: float
    def __init__(self, client: _Optional[str] = ..., step: _Optional[int] = ..., loss: _Optional[float] = ...) -> None: ...

class Totals(_message.Message):
    __slots__ = ("count", "sums", "stats", "counts")
    class SumsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class CountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    count: float
    sums: _containers.ScalarMap[str, float]
    stats: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    counts: _containers.ScalarMap[str, float]
    def __init__(self, count: _Optional[float] = ..., sums: _Optional[_Mapping[str, float]] = ..., stats: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., counts: _Optional[_Mapping[str, float]] = ...) -> None: ...

class ClientReport(_message.Message):
    __slots__ = ("client", "outcome", "examples", "steps", "score", "metrics", "error", "model")
    class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DONE: _ClassVar[ClientReport.Outcome]
        EMPTY: _ClassVar[ClientReport.Outcome]
        NOT_FINITE: _ClassVar[ClientReport.Outcome]
        RAISED: _ClassVar[ClientReport.Outcome]
    DONE: ClientReport.Outcome
    EMPTY: ClientReport.Outcome
    NOT_FINITE: ClientReport.Outcome
    RAISED: ClientReport.Outcome
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    client: str
    outcome: ClientReport.Outcome
    examples: int
    steps: int
    score: float
    metrics: _containers.ScalarMap[str, float]
    error: str
    model: int
    def __init__(self, client: _Optional[str] = ..., outcome: _Optional[_Union[ClientReport.Outcome, str]] = ..., examples: _Optional[int] = ..., steps: _Optional[int] = ..., score: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ..., error: _Optional[str] = ..., model: _Optional[int] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("clients", "totals", "counts", "tensors", "peak_allocated", "peak_reserved", "more", "enclosed", "answer", "figures", "epsilon", "budget_spent")
    class CountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    PEAK_ALLOCATED_FIELD_NUMBER: _ClassVar[int]
    PEAK_RESERVED_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    ENCLOSED_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    BUDGET_SPENT_FIELD_NUMBER: _ClassVar[int]
    clients: _containers.RepeatedCompositeFieldContainer[ClientReport]
    totals: Totals
    counts: _containers.ScalarMap[str, int]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    peak_allocated: int
    peak_reserved: int
    more: _containers.RepeatedCompositeFieldContainer[Result]
    enclosed: bytes
    answer: bytes
    figures: bytes
    epsilon: float
    budget_spent: bool
    def __init__(self, clients: _Optional[_Iterable[_Union[ClientReport, _Mapping]]] = ..., totals: _Optional[_Union[Totals, _Mapping]] = ..., counts: _Optional[_Mapping[str, int]] = ..., tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., peak_allocated: _Optional[int] = ..., peak_reserved: _Optional[int] = ..., more: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., enclosed: _Optional[bytes] = ..., answer: _Optional[bytes] = ..., figures: _Optional[bytes] = ..., epsilon: _Optional[float] = ..., budget_spent: bool = ...) -> None: ...

class Contact(_message.Message):
    __slots__ = ("address", "token", "launched", "trusts_all")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    LAUNCHED_FIELD_NUMBER: _ClassVar[int]
    TRUSTS_ALL_FIELD_NUMBER: _ClassVar[int]
    address: str
    token: str
    launched: bool
    trusts_all: bool
    def __init__(self, address: _Optional[str] = ..., token: _Optional[str] = ..., launched: bool = ..., trusts_all: bool = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("address", "token")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    address: str
    token: str
    def __init__(self, address: _Optional[str] = ..., token: _Optional[str] = ...) -> None: ...

class Sum(_message.Message):
    __slots__ = ("peer", "held", "left", "right", "share")
    PEER_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    RIGHT_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    peer: Peer
    held: str
    left: Sum
    right: Sum
    share: float
    def __init__(self, peer: _Optional[_Union[Peer, _Mapping]] = ..., held: _Optional[str] = ..., left: _Optional[_Union[Sum, _Mapping]] = ..., right: _Optional[_Union[Sum, _Mapping]] = ..., share: _Optional[float] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("round", "tensors", "model", "sum", "reduces")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    REDUCES_FIELD_NUMBER: _ClassVar[int]
    round: int
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    model: str
    sum: Sum
    reduces: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, round: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., model: _Optional[str] = ..., sum: _Optional[_Union[Sum, _Mapping]] = ..., reduces: _Optional[_Iterable[str]] = ...) -> None: ...

class Relayed(_message.Message):
    __slots__ = ("pieces", "seconds", "error", "receiver", "sender")
    PIECES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    pieces: int
    seconds: float
    error: str
    receiver: str
    sender: str
    def __init__(self, pieces: _Optional[int] = ..., seconds: _Optional[float] = ..., error: _Optional[str] = ..., receiver: _Optional[str] = ..., sender: _Optional[str] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("text", "bad_input")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    BAD_INPUT_FIELD_NUMBER: _ClassVar[int]
    text: str
    bad_input: bool
    def __init__(self, text: _Optional[str] = ..., bad_input: bool = ...) -> None: ...

class Leaving(_message.Message):
    __slots__ = ("stream",)
    STREAM_FIELD_NUMBER: _ClassVar[int]
    stream: str
    def __init__(self, stream: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...
