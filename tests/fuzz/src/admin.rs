//! The admin plane, with the input as what several hosts and an operator do. No command is answered twice, and a
//! host that has a key is trusted on no queue where it has not proved that.

use std::collections::BTreeSet;
use std::time::Duration;

use rocewell_auth::{AuthError, Names, prove};
use rocewell_block::QueueCommand;
use rocewell_block::admin::{
    AdminPlane, Catalog, Listener, ListenerKind, NamespaceEntry, Origin, Output, Request, Subsystem, Usage,
};
use rocewell_core::ConnectionIndex;
use rocewell_engine::{Mapping, Span, Time};
use rocewell_wire::nvme::fabrics::{
    Authentication, CONTROLLER_DYNAMIC, Connect, ConnectData, DISCOVERY_NQN, Property,
};
use rocewell_wire::nvme::property::{self, Configuration};
use rocewell_wire::nvme::{Command, opcode};
use zerocopy::{FromBytes, IntoBytes};

use crate::keys::keys;

const QUEUES: usize = 8;
const BUFFER_BYTES: usize = 4096;
const SUBSYSTEMS: [&str; 3] = ["nqn.2026-12.a:s", DISCOVERY_NQN, "nqn.2026-12.a:absent"];
const HOSTS: [&str; 2] = ["nqn.2026-12.a:plain", "nqn.2026-12.a:keyed"];

thread_local! {
    static MEMORY: Mapping = Mapping::anonymous(QUEUES * BUFFER_BYTES).unwrap();
}

#[derive(Default)]
struct Queue {
    is_open: bool,
    is_closing: bool,
    is_connected: bool,
    is_trusted: bool,
    /// Its host and subsystem.
    names: (usize, usize),
    has_proved: bool,
    unanswered: BTreeSet<u32>,
}

struct Stage {
    plane: AdminPlane,
    queues: [Queue; QUEUES],
    memory: Span,
    now: Time,
    slots: u32,
    /// The id in the latest answer to a Connect.
    controller: u16,
    has_key: bool,
}

/// Each step is what to do, on which queue, and a byte for its details. A raw command's bytes follow it.
pub fn run(mut input: &[u8]) {
    let (plane, memory) = (AdminPlane::new(0), MEMORY.with(Mapping::span));
    let mut stage = Stage {
        plane,
        queues: Default::default(),
        memory,
        now: Time(0),
        slots: 0,
        controller: 0,
        has_key: true,
    };
    stage.publish(0);
    while let Some(&[action, queue, detail]) = input.split_off(..3) {
        let index = usize::from(queue) % QUEUES;
        match action % 8 {
            0 => stage.connect(index, detail),
            1 => stage.send(
                index,
                Property::set(property::CC, Configuration::ENABLED.0 ^ u32::from(detail) << 14),
                &[],
            ),
            2 => stage.prove(index),
            3 => stage.close(index),
            4 => stage.publish(detail),
            5 => {
                stage.now = stage.now + Duration::from_secs(detail.into());
                stage.plane.handle_timeout(stage.now);
            }
            _ => {
                let Ok(command) =
                    Command::read_from_bytes(input.split_off(..Command::SIZE).unwrap_or_default())
                else {
                    return;
                };
                let mut data =
                    vec![0; if detail == u8::MAX { BUFFER_BYTES } else { 4 * usize::from(detail) }];
                data.iter_mut().zip(input).for_each(|(byte, given)| *byte = *given);
                // A Connect's names are for `connect` to choose.
                if stage.queues[index].is_connected {
                    stage.send(index, command, &data);
                }
            }
        }
        stage.obey();
    }
}

impl Stage {
    fn publish(&mut self, changes: u8) {
        let has = |bit: u8| changes >> bit & 1 == 1;
        let entry = NamespaceEntry {
            volume: None,
            block_shift: 9,
            read_only: false,
            blocks: 8,
            volume_name: "v".into(),
            uuid: [1; 16],
            nguid: [1; 16],
            deallocated_reads_zeroes: true,
            layout: Default::default(),
            has_cache: !has(1),
        };
        let subsystem = Subsystem {
            nqn: SUBSYSTEMS[0].into(),
            serial: "1".into(),
            model: None,
            namespaces: [(if has(0) { 1024 } else { 1 }, entry)].into(),
            inaccessible: has(1).then_some(1).into_iter().collect(),
            successors: (!has(1)).then(|| (1, [].into())).into_iter().collect(),
            not_ready: (has(1) && has(3)).then_some(1).into_iter().collect(),
            access: rocewell_auth::AccessList { listeners: vec!["l".into()], hosts: has(2).then(Vec::new) },
            is_settling: has(3),
        };
        let address = "192.0.2.1:4420".parse().unwrap();
        self.has_key = !has(4);
        let catalog = Catalog {
            subsystems: (!has(5)).then_some(subsystem.into()).into_iter().collect(),
            listeners: vec![Listener {
                name: "l".into(),
                kind: ListenerKind::Tcp,
                address,
                in_capsule: 4096,
                tls: Default::default(),
                is_up: !has(6),
            }],
            keys: self.has_key.then(|| (HOSTS[1].to_owned(), keys())).into_iter().collect(),
            tls_hosts: Default::default(),
            gateway: has(7).then_some(32),
            referrals: vec![(ListenerKind::Rdma, address)],
        };
        self.plane.handle_catalog(catalog, self.now);
    }

    fn connect(&mut self, index: usize, detail: u8) {
        let queue = &mut self.queues[index];
        if !std::mem::replace(&mut queue.is_open, true) {
            let origin =
                Origin { listener: "l".into(), local: [192, 0, 2, 1].into(), request: None, tls: None };
            self.plane.handle_opened(ConnectionIndex(index as u32), origin);
        }
        if queue.is_connected || !queue.unanswered.is_empty() {
            return;
        }
        queue.names = (usize::from(detail & 1), usize::from(detail >> 1 & 3) % SUBSYSTEMS.len());
        let queue_id = u16::from(detail >> 3 & 3);
        let controller = if queue_id == 0 {
            CONTROLLER_DYNAMIC
        } else {
            self.controller.wrapping_sub((detail >> 5).into())
        };
        let data = ConnectData::new([0; 16], controller, SUBSYSTEMS[queue.names.1], HOSTS[queue.names.0]);
        self.send(index, Connect { queue_id, sq_size: 31, ..Connect::default() }.command(), data.as_bytes());
    }

    fn prove(&mut self, index: usize) {
        let Queue { is_connected: true, names: (host, subsystem), .. } = self.queues[index] else { return };
        self.queues[index].has_proved = true;
        _ = prove::<AuthError>(
            &keys(),
            Names { host: HOSTS[host], subsystem: SUBSYSTEMS[subsystem] },
            |message, _| {
                let mut message = message.to_vec();
                // Only the first group that it offers, which takes no arithmetic.
                if message[1] == 0 {
                    message[11] = 1;
                }
                for (is_send, data) in [(true, &message[..]), (false, &[0; BUFFER_BYTES])] {
                    self.send(index, Authentication { is_send, length: data.len() as u32 }.command(), data);
                    self.obey();
                }
                Ok(self.buffer(index).to_vec())
            },
        );
    }

    fn buffer(&self, index: usize) -> Span {
        self.memory.slice(index * BUFFER_BYTES, BUFFER_BYTES)
    }

    /// It leaves out what a core would not pass on.
    fn send(&mut self, index: usize, command: Command, bytes: &[u8]) {
        let (data, queue) = (self.buffer(index).first(bytes.len()), &mut self.queues[index]);
        let is_connect = command.fabrics_type() == Some(opcode::fabrics::CONNECT);
        if !queue.is_open
            || !queue.is_connected && !is_connect
            || !queue.is_trusted && !queue.unanswered.is_empty()
        {
            return;
        }
        data.write(0, bytes);
        self.slots += 1;
        queue.unanswered.insert(self.slots);
        let request = Request { index: ConnectionIndex(index as u32), slot: self.slots, command, data };
        self.plane.handle_command(request, &|_| Usage::default(), self.now);
    }

    fn close(&mut self, index: usize) {
        if std::mem::take(&mut self.queues[index]).is_open {
            self.plane.handle_closed(ConnectionIndex(index as u32));
        }
    }

    fn obey(&mut self) {
        let mut named = None;
        while let Some(output) = self.plane.poll_output() {
            if let Output::Flush { ticket, .. } = output {
                self.plane.handle_flushed(ticket, ticket % 3 != 0);
            }
            if let Output::Close(index, _) = output {
                self.queues[index.0 as usize].is_closing = true;
            }
            let Output::Command(key, order) = output else { continue };
            let queue = &mut self.queues[key.0 as usize];
            match order {
                QueueCommand::Answer { slot, result, .. } => {
                    assert!(queue.unanswered.remove(&slot), "an answer that is not due");
                    if named.take() == Some(key) {
                        self.controller = result as u16;
                    }
                }
                QueueCommand::Connect(_) => (queue.is_connected, named) = (true, Some(key)),
                QueueCommand::Authenticated => queue.is_trusted = true,
                QueueCommand::Confirm(fence) => self.plane.handle_confirmed(fence),
                _ => {}
            }
        }
        for queue in self.queues.iter().filter(|queue| self.has_key && queue.names == (1, 0)) {
            assert!(!queue.is_trusted || queue.has_proved || queue.is_closing, "a stranger is trusted");
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let log_in = [0, 0, 1, 2, 0, 0, 1, 0, 0, 0, 1, 9, 2, 1, 0];
    let commands = [
        Command::identify(1, 0),
        Command::get_log_page(0x0c, 0, 0, BUFFER_BYTES as u32),
        Command::set_features(0x0b, u32::MAX),
        Command::new(opcode::admin::ASYNC_EVENT_REQUEST, 0),
    ];
    commands
        .map(|command| [&log_in[..], &[6, 0, u8::MAX], command.as_bytes(), &[4, 0, 3, 3, 0, 0]].concat())
        .into()
}
