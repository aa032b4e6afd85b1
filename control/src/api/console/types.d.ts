// The fields of the API's answers that the console reads. /openapi.json describes them all.

type Labels = Record<string, string>;
type Chosen = Record<string, { value: unknown; stated: unknown }>;

interface Resource {
  owner?: "file" | "api";
  labels?: Labels;
  chosen?: Chosen;
  state?: string;
  reason?: string | null;
}

interface Named extends Resource {
  name: string;
}

interface Pool extends Named {
  backend: string;
  path: string | null;
  ceph_pool: string | null;
  ceph_config: string | null;
  ceph_user: string | null;
  overcommit: boolean;
  capacity: number | null;
  used: number | null;
  provisioned: number | null;
  available: number | null;
  volumes: number;
  snapshots: number;
  undeclared: string[];
}

interface Volume extends Named {
  backend: string;
  pool: string | null;
  path: string | null;
  stored_at: string | null;
  image: string | null;
  holder: string | null;
  from_snapshot: string | null;
  from_volume: string | null;
  size: number | null;
  allocated: number | null;
  block_size: number;
  read_only: boolean;
  write_cache: boolean;
  max_iops: number | null;
  max_bandwidth: number | null;
  rollback_error: string | null;
  uuid: string | null;
  nguid: string | null;
}

interface Reservation {
  type: string | null;
  holder: string | null;
  persists_through_power_loss: boolean;
  registrants: { host_nqn: string; host_id: string; key: string; is_holder: boolean }[];
}

interface Snapshot extends Named {
  volume: string;
  pool: string | null;
  size: number | null;
  allocated: number | null;
  block_size: number;
  created: string;
  stored_at: string | null;
}

interface Namespace {
  name: string;
  nsid: number;
  read_only?: boolean;
}

interface Export extends Named {
  nqn: string;
  serial: string;
  model?: string;
  volumes: Namespace[];
  listeners: string[];
  hosts: "any" | string[];
}

interface ConnectCommand {
  listener: string;
  protocol: string;
  hosts: "any" | string[];
  command: string;
  note: string | null;
}

interface Host extends Resource {
  nqn: string;
  authentication: string;
  tls_required: boolean;
  exports: string[];
  connections: number;
}

interface Listener extends Named {
  protocol: string;
  address: string;
  provider: string | null;
  cores: number[];
  discovery_only: boolean;
  tls: string;
  tls_cert_file?: string;
}

interface Bucket extends Named {
  path: string;
  layout: string;
  quota: number | null;
  objects: number | null;
  bytes: number | null;
  uploads: number | null;
  upload_bytes: number | null;
  created_by: string | null;
  access_keys: string[];
}

interface AccessKey extends Resource {
  id: string;
  buckets: Record<string, string>;
  max_buckets: number | null;
  bucket_quota: number | null;
  secret?: string;
}

interface Connection extends Resource {
  id: number;
  protocol: string;
  listener: string;
  peer: string;
  core: number;
  queue: number | null;
  host: string | null;
  subsystem: string | null;
  tls: string | null;
  teardown_error: string | null;
}

interface Disconnect {
  time: string;
  listener: string;
  peer: string;
  host: string | null;
  subsystem: string | null;
  reason: string;
  code?: string | null;
}

interface Problem {
  resource: string;
  cause: string;
  cure: string;
}

interface RecentEvent {
  time: string;
  first_time: string;
  count: number;
  kind: "refusal" | "restart" | "change" | "problem";
  resource: string;
  cause: string;
  cure: string | null;
  code: string | null;
  peer: string | null;
  host: string | null;
  subsystem: string | null;
  access_key: string | null;
  bucket: string | null;
}

interface AuditEntry {
  id: string;
  time: string;
  event: string;
  from: string;
  token: string;
  request: string;
  status?: number;
  error?: string;
}

interface Status {
  version: string;
  health: "ok" | "degraded" | "down";
  problems: Problem[];
  notices: string[];
  token: "admin" | "monitor" | "none";
  processes: { supervisor: number; control: number; dataplane: number | null };
  cores: { cpu: number; io_queues: number }[];
  gateway: { id: number | null; drained: boolean; owned: string[] };
  listeners: Listener[];
  pools: Pool[];
  volumes: Volume[];
  exports: Export[];
  buckets: Bucket[];
  connections: number;
  recent_disconnects: Disconnect[];
}

interface CommandStats {
  operations: number;
  bytes: number;
  errors: number;
  latency_nanoseconds: number;
  latency_buckets: number[];
}

type Commands = Record<string, CommandStats>;
type Counted = { commands: Commands };
type ConnectionStats = Counted & { id: number; listener: string; host: string | null; subsystem: string | null };

interface Stats {
  dataplane: number | null;
  time_nanoseconds: number;
  latency_bounds_nanoseconds: number[];
  cores: Record<string, Record<string, number>>;
  transports: Record<string, Record<string, number>>;
  volumes: Record<string, Counted>;
  hosts: Record<string, Counted>;
  connections: ConnectionStats[];
  s3: Counted & { connections: number; buckets: Record<string, Counted>; keys?: Record<string, Counted> };
}
