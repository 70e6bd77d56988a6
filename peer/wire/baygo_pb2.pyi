from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("hello", "summary", "heartbeat", "subscribe", "payload", "unsubscribe", "chunk", "ack", "offer", "accept", "close", "piece", "taken", "channel")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    SUBSCRIBE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    UNSUBSCRIBE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    ACK_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    TAKEN_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    summary: Summary
    heartbeat: Heartbeat
    subscribe: Subscribe
    payload: Payload
    unsubscribe: Unsubscribe
    chunk: Chunk
    ack: Ack
    offer: Offer
    accept: Accept
    close: Close
    piece: Piece
    taken: Taken
    channel: int
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., subscribe: _Optional[_Union[Subscribe, _Mapping]] = ..., payload: _Optional[_Union[Payload, _Mapping]] = ..., unsubscribe: _Optional[_Union[Unsubscribe, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., ack: _Optional[_Union[Ack, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., accept: _Optional[_Union[Accept, _Mapping]] = ..., close: _Optional[_Union[Close, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ..., taken: _Optional[_Union[Taken, _Mapping]] = ..., channel: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "sender", "receiver", "incarnation", "specification", "uptime_seconds")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    SPECIFICATION_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    sender: str
    receiver: str
    incarnation: int
    specification: str
    uptime_seconds: float
    def __init__(self, protocol: _Optional[int] = ..., sender: _Optional[str] = ..., receiver: _Optional[str] = ..., incarnation: _Optional[int] = ..., specification: _Optional[str] = ..., uptime_seconds: _Optional[float] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Offer(_message.Message):
    __slots__ = ("study", "channel")
    STUDY_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    study: str
    channel: int
    def __init__(self, study: _Optional[str] = ..., channel: _Optional[int] = ...) -> None: ...

class Accept(_message.Message):
    __slots__ = ("study", "channel", "offered", "specification")
    STUDY_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    OFFERED_FIELD_NUMBER: _ClassVar[int]
    SPECIFICATION_FIELD_NUMBER: _ClassVar[int]
    study: str
    channel: int
    offered: int
    specification: str
    def __init__(self, study: _Optional[str] = ..., channel: _Optional[int] = ..., offered: _Optional[int] = ..., specification: _Optional[str] = ...) -> None: ...

class Close(_message.Message):
    __slots__ = ("study", "channel")
    STUDY_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    study: str
    channel: int
    def __init__(self, study: _Optional[str] = ..., channel: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("data", "last")
    DATA_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    last: bool
    def __init__(self, data: _Optional[bytes] = ..., last: _Optional[bool] = ...) -> None: ...

class Taken(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PublishReply(_message.Message):
    __slots__ = ("list_version", "list_digest")
    LIST_VERSION_FIELD_NUMBER: _ClassVar[int]
    LIST_DIGEST_FIELD_NUMBER: _ClassVar[int]
    list_version: int
    list_digest: str
    def __init__(self, list_version: _Optional[int] = ..., list_digest: _Optional[str] = ...) -> None: ...

class DocumentsRequest(_message.Message):
    __slots__ = ("kind", "after_version")
    KIND_FIELD_NUMBER: _ClassVar[int]
    AFTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    kind: str
    after_version: int
    def __init__(self, kind: _Optional[str] = ..., after_version: _Optional[int] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("sequence", "round", "heard", "body")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    HEARD_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    round: int
    heard: int
    body: bytes
    def __init__(self, sequence: _Optional[int] = ..., round: _Optional[int] = ..., heard: _Optional[int] = ..., body: _Optional[bytes] = ...) -> None: ...

class Ack(_message.Message):
    __slots__ = ("heard",)
    HEARD_FIELD_NUMBER: _ClassVar[int]
    heard: int
    def __init__(self, heard: _Optional[int] = ...) -> None: ...

class Subscribe(_message.Message):
    __slots__ = ("subscription", "round", "body")
    SUBSCRIPTION_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    subscription: int
    round: int
    body: bytes
    def __init__(self, subscription: _Optional[int] = ..., round: _Optional[int] = ..., body: _Optional[bytes] = ...) -> None: ...

class Payload(_message.Message):
    __slots__ = ("subscription", "body")
    SUBSCRIPTION_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    subscription: int
    body: bytes
    def __init__(self, subscription: _Optional[int] = ..., body: _Optional[bytes] = ...) -> None: ...

class Unsubscribe(_message.Message):
    __slots__ = ("subscription",)
    SUBSCRIPTION_FIELD_NUMBER: _ClassVar[int]
    subscription: int
    def __init__(self, subscription: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("total", "offset", "data", "head")
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    total: int
    offset: int
    data: bytes
    head: bytes
    def __init__(self, total: _Optional[int] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ..., head: _Optional[bytes] = ...) -> None: ...

class Parcel(_message.Message):
    __slots__ = ("facts", "arrays")
    FACTS_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    facts: str
    arrays: _containers.RepeatedCompositeFieldContainer[Tensor]
    def __init__(self, facts: _Optional[str] = ..., arrays: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class ResultRequest(_message.Message):
    __slots__ = ("study", "posterior", "wait_seconds")
    STUDY_FIELD_NUMBER: _ClassVar[int]
    POSTERIOR_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    study: str
    posterior: bool
    wait_seconds: float
    def __init__(self, study: _Optional[str] = ..., posterior: _Optional[bool] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class AuditRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ("study",)
    STUDY_FIELD_NUMBER: _ClassVar[int]
    study: str
    def __init__(self, study: _Optional[str] = ...) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("report",)
    REPORT_FIELD_NUMBER: _ClassVar[int]
    report: str
    def __init__(self, report: _Optional[str] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("study",)
    STUDY_FIELD_NUMBER: _ClassVar[int]
    study: str
    def __init__(self, study: _Optional[str] = ...) -> None: ...

class DescribeReply(_message.Message):
    __slots__ = ("columns",)
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: str
    def __init__(self, columns: _Optional[str] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("csv", "parcel")
    CSV_FIELD_NUMBER: _ClassVar[int]
    PARCEL_FIELD_NUMBER: _ClassVar[int]
    csv: str
    parcel: bytes
    def __init__(self, csv: _Optional[str] = ..., parcel: _Optional[bytes] = ...) -> None: ...

class PredictRequest(_message.Message):
    __slots__ = ("table", "level", "study", "novelty")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    STUDY_FIELD_NUMBER: _ClassVar[int]
    NOVELTY_FIELD_NUMBER: _ClassVar[int]
    table: Table
    level: float
    study: str
    novelty: bool
    def __init__(self, table: _Optional[_Union[Table, _Mapping]] = ..., level: _Optional[float] = ..., study: _Optional[str] = ..., novelty: _Optional[bool] = ...) -> None: ...

class PredictReply(_message.Message):
    __slots__ = ("mean", "sd", "lower", "upper", "classes", "probabilities", "missing", "notes", "novelty", "unfamiliar", "targets", "interim")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    SD_FIELD_NUMBER: _ClassVar[int]
    LOWER_FIELD_NUMBER: _ClassVar[int]
    UPPER_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    NOVELTY_FIELD_NUMBER: _ClassVar[int]
    UNFAMILIAR_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    INTERIM_FIELD_NUMBER: _ClassVar[int]
    mean: _containers.RepeatedScalarFieldContainer[float]
    sd: _containers.RepeatedScalarFieldContainer[float]
    lower: _containers.RepeatedScalarFieldContainer[float]
    upper: _containers.RepeatedScalarFieldContainer[float]
    classes: _containers.RepeatedScalarFieldContainer[str]
    probabilities: _containers.RepeatedScalarFieldContainer[float]
    missing: _containers.RepeatedScalarFieldContainer[str]
    notes: _containers.RepeatedScalarFieldContainer[str]
    novelty: _containers.RepeatedScalarFieldContainer[float]
    unfamiliar: _containers.RepeatedScalarFieldContainer[bool]
    targets: _containers.RepeatedScalarFieldContainer[str]
    interim: str
    def __init__(self, mean: _Optional[_Iterable[float]] = ..., sd: _Optional[_Iterable[float]] = ..., lower: _Optional[_Iterable[float]] = ..., upper: _Optional[_Iterable[float]] = ..., classes: _Optional[_Iterable[str]] = ..., probabilities: _Optional[_Iterable[float]] = ..., missing: _Optional[_Iterable[str]] = ..., notes: _Optional[_Iterable[str]] = ..., novelty: _Optional[_Iterable[float]] = ..., unfamiliar: _Optional[_Iterable[bool]] = ..., targets: _Optional[_Iterable[str]] = ..., interim: _Optional[str] = ...) -> None: ...

class AddRowsRequest(_message.Message):
    __slots__ = ("table", "batch", "study")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    STUDY_FIELD_NUMBER: _ClassVar[int]
    table: Table
    batch: str
    study: str
    def __init__(self, table: _Optional[_Union[Table, _Mapping]] = ..., batch: _Optional[str] = ..., study: _Optional[str] = ...) -> None: ...

class BatchPart(_message.Message):
    __slots__ = ("table", "batch", "last", "study")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    STUDY_FIELD_NUMBER: _ClassVar[int]
    table: Table
    batch: str
    last: bool
    study: str
    def __init__(self, table: _Optional[_Union[Table, _Mapping]] = ..., batch: _Optional[str] = ..., last: _Optional[bool] = ..., study: _Optional[str] = ...) -> None: ...

class AddRowsReply(_message.Message):
    __slots__ = ("accepted", "left_out", "repeated", "stored")
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    accepted: int
    left_out: int
    repeated: bool
    stored: int
    def __init__(self, accepted: _Optional[int] = ..., left_out: _Optional[int] = ..., repeated: _Optional[bool] = ..., stored: _Optional[int] = ...) -> None: ...

class ReplaceRowsReply(_message.Message):
    __slots__ = ("rows",)
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    def __init__(self, rows: _Optional[int] = ...) -> None: ...

class WithdrawRequest(_message.Message):
    __slots__ = ("study",)
    STUDY_FIELD_NUMBER: _ClassVar[int]
    study: str
    def __init__(self, study: _Optional[str] = ...) -> None: ...

class WithdrawReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
