//! The order of a direct session's requests. It moves on only when a request has succeeded.

use rocewell_boundary::{DIRECT_CORES_MAX, DIRECT_TASKS_MAX};
use rocewell_wire::direct::{Code, ConnectRequest, Hello, QueuePairEnd, Request, Role};
use rocewell_wire::nvme::fabrics::NQN_LENGTH_MAX;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LifecycleError {
    #[error("{request} is out of order; the session expects {expected}")]
    Order { request: &'static str, expected: &'static str },
    #[error("the {name} must be from 1 to {most}, and is {found}")]
    Count { name: &'static str, found: u32, most: u16 },
    #[error("context index {index} is out of range; the session has {cores} cores")]
    Index { index: u32, cores: usize },
    #[error("context {0} has that connection already")]
    Repeated(u32),
    #[error("context {0} needs its data connection before its control connection")]
    ControlFirst(u32),
    #[error("the {0} has over {NQN_LENGTH_MAX} bytes")]
    LongName(&'static str),
}

impl LifecycleError {
    pub fn code(&self) -> Code {
        match self {
            Self::Order { .. } | Self::ControlFirst(_) => Code::UNEXPECTED,
            Self::Repeated(_) => Code::IN_USE,
            Self::Count { .. } | Self::Index { .. } | Self::LongName(_) => Code::INVALID_VALUE,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lifecycle {
    New,
    Open,
    /// With the connection that each core needs next, if any.
    Connecting(Vec<Option<Role>>),
    Connected,
    Started,
    Stopped,
    Over,
}

impl Lifecycle {
    /// Where the session will be if `request` succeeds. In a new session, a query or an init opens the default export.
    pub fn after(&self, request: &Request) -> Result<Self, LifecycleError> {
        Ok(match (self, request) {
            (Self::New, Request::Hello(Hello { export, .. })) if export.len() > NQN_LENGTH_MAX => {
                return Err(LifecycleError::LongName("export's name"));
            }
            (
                Self::New,
                Request::Hello(Hello { host, .. })
                | Request::Messaging(ConnectRequest { host, .. })
                | Request::Authenticate { host, .. },
            ) if host.len() > NQN_LENGTH_MAX => return Err(LifecycleError::LongName("host's name")),
            (Self::New, Request::Authenticate { .. }) => Self::New,
            (Self::New, Request::Messaging(_)) => Self::Over,
            (Self::New, Request::Hello(_) | Request::Query) => Self::Open,
            (_, Request::Query) => self.clone(),
            (Self::New | Self::Open, Request::Init(init)) => {
                check_count("task count", init.task_count, DIRECT_TASKS_MAX)?;
                check_count("core count", init.core_count, DIRECT_CORES_MAX)?;
                Self::Connecting(vec![Some(Role::Data); init.core_count as usize])
            }
            (Self::Connecting(needs), Request::Connect(link)) => connect(needs.clone(), link)?,
            (Self::Connected, Request::Start) => Self::Started,
            (Self::Started, Request::Stop) => Self::Stopped,
            (Self::Stopped, Request::Shutdown) => Self::Over,
            _ => return Err(LifecycleError::Order { request: request.name(), expected: self.expected() }),
        })
    }

    pub fn expected(&self) -> &'static str {
        match self {
            Self::New => "hello, query or init",
            Self::Open => "init",
            Self::Connecting(_) => "create connection",
            Self::Connected => "start",
            Self::Started => "stop",
            Self::Stopped => "shutdown",
            Self::Over => "nothing more",
        }
    }
}

fn check_count(name: &'static str, found: u32, most: u16) -> Result<(), LifecycleError> {
    if (1..=most.into()).contains(&found) { Ok(()) } else { Err(LifecycleError::Count { name, found, most }) }
}

/// A control queue pair that waited for its data queue pair could take shared receives that no core gives back.
fn connect(
    mut needs: Vec<Option<Role>>,
    &QueuePairEnd { context, role, .. }: &QueuePairEnd,
) -> Result<Lifecycle, LifecycleError> {
    let cores = needs.len();
    let need = needs.get_mut(context as usize).ok_or(LifecycleError::Index { index: context, cores })?;
    *need = match (*need, role) {
        (Some(Role::Data), Role::Data) => Some(Role::Control),
        (Some(Role::Control), Role::Control) => None,
        (Some(Role::Data), Role::Control) => return Err(LifecycleError::ControlFirst(context)),
        _ => return Err(LifecycleError::Repeated(context)),
    };
    Ok(if needs.iter().all(Option::is_none) { Lifecycle::Connected } else { Lifecycle::Connecting(needs) })
}

#[cfg(test)]
mod tests {
    use rocewell_wire::direct::{Hello, Init};

    use super::*;

    fn link(context: u32, role: Role) -> Request {
        Request::Connect(QueuePairEnd { context, role, blob: Vec::new() })
    }

    #[test]
    fn at_each_stage_only_the_next_request_and_a_query_are_taken() {
        let script = [
            Request::Hello(Hello {
                features: 0,
                nsid: 0,
                export: String::new(),
                host: String::new(),
                claim: None,
            }),
            Request::Init(Init { task_count: 1, core_count: 1, memory: Vec::new() }),
            link(0, Role::Data),
            link(0, Role::Control),
            Request::Start,
            Request::Stop,
            Request::Shutdown,
        ];
        let mut stage = Lifecycle::New;
        for (slot, next) in script.iter().enumerate() {
            for (other_slot, other) in script.iter().enumerate() {
                let skips_the_hello = (slot, other_slot) == (0, 1);
                assert_eq!(
                    stage.after(other).is_ok(),
                    other_slot == slot || skips_the_hello,
                    "{stage:?} {other:?}"
                );
            }
            assert!(slot == 0 || stage.after(&Request::Query) == Ok(stage.clone()));
            stage = stage.after(next).unwrap();
        }
        assert_eq!(stage, Lifecycle::Over);
    }

    #[test]
    fn cores_connect_in_any_order() {
        let mut stage = Lifecycle::Connecting(vec![Some(Role::Data); 2]);
        assert_eq!(stage.after(&link(2, Role::Data)), Err(LifecycleError::Index { index: 2, cores: 2 }));
        for request in
            [link(1, Role::Data), link(0, Role::Data), link(0, Role::Control), link(1, Role::Control)]
        {
            assert!(stage.after(&Request::Start).is_err());
            stage = stage.after(&request).unwrap();
        }
        assert_eq!(stage, Lifecycle::Connected);
    }
}
