//! A Connect that is refused. The host gets a status, which tells it little; the operator gets the cause.

use rocewell_auth::RefusalCode;
use rocewell_core::ConnectionIndex;
use rocewell_wire::nvme::Status;
use rocewell_wire::nvme::fabrics::{ConnectData, InvalidParameter};
use rocewell_wire::nvme::text;

use super::{AdminPlane, Output, Refusal, Request};

/// The host's and the subsystem's, where they could be read.
pub type StatedNames = (Option<String>, Option<String>);

pub(super) struct Denial {
    answer: Refusal,
    code: RefusalCode,
    cause: String,
}

impl Denial {
    pub fn new(answer: Refusal, code: RefusalCode, cause: impl ToString) -> Self {
        Self { answer, code, cause: cause.to_string() }
    }

    pub fn temporary(status: Status, code: RefusalCode, cause: impl ToString) -> Self {
        Self::new(Refusal::temporary(status), code, cause)
    }

    pub fn malformed(parameter: InvalidParameter) -> Self {
        let answer = Refusal { result: parameter.result(), ..Status::CONNECT_INVALID_PARAMETERS.into() };
        Self::new(
            answer,
            RefusalCode::Malformed,
            format_args!("its Connect has an invalid {}", parameter.name()),
        )
    }

    /// The same Connect may succeed later.
    pub fn not_now(parameter: InvalidParameter, code: RefusalCode, cause: &str) -> Self {
        Self::new(
            Refusal { status: Status::CONNECT_INVALID_PARAMETERS, result: parameter.result() },
            code,
            cause,
        )
    }
}

pub(super) fn stated_names(connect: &Request) -> StatedNames {
    let data: ConnectData = connect.data.read(0);
    (text::nqn(&data.host_nqn).map(str::to_owned), text::nqn(&data.subsystem_nqn).map(str::to_owned))
}

impl AdminPlane {
    /// Returns the host's answer.
    pub(super) fn deny(&mut self, index: ConnectionIndex, denial: Denial, names: StatedNames) -> Refusal {
        self.tell_refusal(index, denial.code, denial.cause, names);
        denial.answer
    }

    pub(super) fn tell_refusal(
        &mut self,
        index: ConnectionIndex,
        code: RefusalCode,
        cause: String,
        names: StatedNames,
    ) {
        self.outputs.ready.push_back(Output::Refused { index, code, cause, names });
    }
}
