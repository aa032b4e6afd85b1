//! Completion statuses.

use std::fmt;

/// How a command ended. The constants allow a retry; [`Status::do_not_retry`] forbids it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Status(u16);

const PHASE: u16 = 1;
const TYPE_AND_CODE: u16 = 0x0ffe;
const DO_NOT_RETRY: u16 = 1 << 15;

macro_rules! statuses {
    ($($kind:literal { $($name:ident = $code:literal $text:literal,)* })*) => {
        impl Status {
            $($(pub const $name: Self = Self::new($kind, $code);)*)*

            fn text(self) -> Option<&'static str> {
                match self.cause() {
                    $($(Self::$name => Some($text),)*)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    // Generic.
    0 {
        SUCCESS = 0x00 "success",
        INVALID_OPCODE = 0x01 "invalid opcode",
        INVALID_FIELD = 0x02 "invalid field in command",
        COMMAND_ID_CONFLICT = 0x03 "command identifier conflict",
        DATA_TRANSFER_ERROR = 0x04 "data transfer error",
        INTERNAL_ERROR = 0x06 "internal error",
        ABORT_REQUESTED = 0x07 "aborted on request",
        ABORTED_QUEUE_DELETED = 0x08 "aborted because the queue was deleted",
        ABORTED_FAILED_FUSED = 0x09 "aborted because the other fused command failed",
        ABORTED_MISSING_FUSED = 0x0a "aborted because the other fused command is missing",
        INVALID_NAMESPACE = 0x0b "invalid namespace or format",
        COMMAND_SEQUENCE_ERROR = 0x0c "command sequence error",
        INVALID_SGL_SEGMENT = 0x0d "invalid SGL segment descriptor",
        INVALID_SGL_COUNT = 0x0e "invalid number of SGL descriptors",
        SGL_LENGTH_INVALID = 0x0f "data SGL length invalid",
        METADATA_SGL_LENGTH_INVALID = 0x10 "metadata SGL length invalid",
        SGL_TYPE_INVALID = 0x11 "SGL descriptor type invalid",
        ATOMIC_WRITE_UNIT_EXCEEDED = 0x14 "atomic write unit exceeded",
        OPERATION_DENIED = 0x15 "operation denied",
        SGL_OFFSET_INVALID = 0x16 "SGL offset invalid",
        HOST_ID_INCONSISTENT = 0x18 "host identifier has an inconsistent format",
        KEEP_ALIVE_EXPIRED = 0x19 "keep-alive timer expired",
        KEEP_ALIVE_INVALID = 0x1a "keep-alive timeout invalid",
        ABORTED_BY_PREEMPT = 0x1b "aborted by a preempt",
        WRITE_PROTECTED = 0x20 "namespace is write protected",
        COMMAND_INTERRUPTED = 0x21 "command interrupted",
        TRANSIENT_TRANSPORT_ERROR = 0x22 "transient transport error",
        HOST_ID_NOT_INITIALIZED = 0x27 "host identifier is zero",
        LBA_OUT_OF_RANGE = 0x80 "LBA out of range",
        CAPACITY_EXCEEDED = 0x81 "capacity exceeded",
        NAMESPACE_NOT_READY = 0x82 "namespace not ready",
        RESERVATION_CONFLICT = 0x83 "reservation conflict",
    }
    // Command specific. From 0x80 the NVM command set reuses the codes of the fabrics commands.
    1 {
        INVALID_QUEUE_ID = 0x01 "invalid queue identifier",
        INVALID_QUEUE_SIZE = 0x02 "invalid queue size",
        ABORT_LIMIT_EXCEEDED = 0x03 "abort command limit exceeded",
        EVENT_LIMIT_EXCEEDED = 0x05 "asynchronous event request limit exceeded",
        INVALID_LOG_PAGE = 0x09 "invalid log page",
        INVALID_FORMAT = 0x0a "invalid format",
        FEATURE_NOT_SAVEABLE = 0x0d "feature not saveable",
        FEATURE_NOT_CHANGEABLE = 0x0e "feature not changeable",
        FEATURE_NOT_PER_NAMESPACE = 0x0f "feature not namespace specific",
        CONNECT_INCOMPATIBLE_FORMAT = 0x80 "incompatible format or conflicting attributes",
        CONNECT_CONTROLLER_BUSY = 0x81 "controller busy",
        CONNECT_INVALID_PARAMETERS = 0x82 "invalid Connect parameters or read-only range",
        CONNECT_RESTART_DISCOVERY = 0x83 "restart discovery or command size limit exceeded",
        CONNECT_INVALID_HOST = 0x84 "host not allowed",
        INVALID_QUEUE_TYPE = 0x85 "invalid queue type",
        DISCOVER_RESTART = 0x90 "discovery log changed",
        AUTHENTICATION_REQUIRED = 0x91 "authentication required",
    }
    // Media and data integrity.
    2 {
        WRITE_FAULT = 0x80 "write fault",
        UNRECOVERED_READ_ERROR = 0x81 "unrecovered read error",
        COMPARE_FAILURE = 0x85 "compare failure",
        ACCESS_DENIED = 0x86 "access denied",
        UNWRITTEN_BLOCK = 0x87 "deallocated or unwritten block",
    }
    // Path related.
    3 {
        INTERNAL_PATH_ERROR = 0x00 "internal path error",
        ANA_PERSISTENT_LOSS = 0x01 "asymmetric access persistent loss",
        ANA_INACCESSIBLE = 0x02 "asymmetric access inaccessible",
        ANA_TRANSITION = 0x03 "asymmetric access transition",
        CONTROLLER_PATH_ERROR = 0x60 "controller pathing error",
        HOST_PATH_ERROR = 0x70 "host pathing error",
        ABORTED_BY_HOST = 0x71 "aborted by the host",
    }
}

impl Status {
    pub const COMMAND_SIZE_LIMIT_EXCEEDED: Self = Self::CONNECT_RESTART_DISCOVERY;

    /// From a status code type (three bits) and a status code.
    #[inline]
    pub const fn new(kind: u8, code: u8) -> Self {
        Self((kind as u16 & 7) << 9 | (code as u16) << 1)
    }

    /// From a completion's last two bytes. The phase bit means nothing on a fabric.
    #[inline]
    pub const fn from_field(field: u16) -> Self {
        Self(field & !PHASE)
    }

    #[inline]
    pub const fn field(self) -> u16 {
        self.0
    }

    #[inline]
    pub const fn kind(self) -> u8 {
        (self.0 >> 9) as u8 & 7
    }

    #[inline]
    pub const fn code(self) -> u8 {
        (self.0 >> 1) as u8
    }

    #[inline]
    pub const fn is_path_related(self) -> bool {
        self.kind() == Self::ANA_INACCESSIBLE.kind()
    }

    #[inline]
    pub const fn is_success(self) -> bool {
        self.0 & TYPE_AND_CODE == 0
    }

    /// The same status, telling the host that a retry can never succeed.
    #[inline]
    #[must_use]
    pub const fn do_not_retry(self) -> Self {
        Self(self.0 | DO_NOT_RETRY)
    }

    #[inline]
    pub const fn may_retry(self) -> bool {
        self.0 & DO_NOT_RETRY == 0
    }

    /// The type and code alone, to compare with the constants.
    #[inline]
    #[must_use]
    pub const fn cause(self) -> Self {
        Self(self.0 & TYPE_AND_CODE)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.text().unwrap_or("unknown status");
        let retry = if self.may_retry() { "" } else { ", do not retry" };
        write!(f, "{text} (status {:#x}{:02x}{retry})", self.kind(), self.code())
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
