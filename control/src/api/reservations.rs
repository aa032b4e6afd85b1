//! `/api/v1/volumes/NAME/reservation`. The dataplane has the state, and is asked each time.

use axum::Json;
use axum::http::StatusCode;
use rocewell_boundary::{Reply, Request, RequestError};
use rocewell_config::{Name, Volume};
use rocewell_volume::reservation::{self, Reservation};
use serde::Serialize;
use utoipa::ToSchema;

use super::audience::{Audience, Reader};
use super::audit::{Difference, Record};
use super::change::{self, Change, conflict};
use super::extract::Path;
use super::kind::Kind;
use super::{ApiError, ApiResult, Code};
use crate::model::Appliance;

#[derive(Serialize, ToSchema)]
pub struct ReservationStatus {
    /// Null, `write-exclusive` or `exclusive-access`; or one of those two with `-registrants-only` or
    /// `-all-registrants`.
    #[serde(rename = "type")]
    #[schema(value_type = Option<String>)]
    kind: Option<reservation::Kind>,
    /// The name of the host that holds it. Null if none does, or if all registrants do.
    holder: Option<String>,
    /// It counts the changes of registrations.
    generation: u32,
    persists_through_power_loss: bool,
    registrants: Vec<Registrant>,
}

#[derive(Serialize, ToSchema)]
struct Registrant {
    /// A UUID. This and the host's name are withheld without the admin token.
    host_id: String,
    host_nqn: String,
    /// `0x` and hexadecimal digits, as JSON's readers lose the low bits of so large a number.
    key: String,
    is_holder: bool,
}

impl ReservationStatus {
    fn new(Reservation { kind, generation, persists, registrants }: Reservation, audience: Audience) -> Self {
        let registrants = Vec::from_iter(registrants.iter().map(|each| Registrant {
            host_id: audience.name(&each.host_id.to_string()).to_owned(),
            host_nqn: audience.name(&each.host_nqn).to_owned(),
            key: format!("{:#x}", each.key),
            is_holder: each.is_holder,
        }));
        let is_shared = kind.is_some_and(reservation::Kind::is_held_by_all);
        let holder = registrants.iter().find(|each| each.is_holder && !is_shared);
        let holder = holder.map(|each| each.host_nqn.clone());
        Self { kind, holder, generation, persists_through_power_loss: persists, registrants }
    }
}

fn refusal(error: RequestError) -> ApiError {
    match error {
        RequestError::Offline | RequestError::NotOwner => ApiError::refused(Code::Offline, error),
        error => conflict(error),
    }
}

async fn read(change: &Change, volume: String, audience: Audience) -> ApiResult<ReservationStatus> {
    match change.ask(Request::Reservation { volume }).await {
        Some(Ok(Reply::Reservation(reservation))) => Ok(ReservationStatus::new(reservation, audience)),
        Some(Err(error)) => Err(refusal(error)),
        _ => Err(ApiError::unavailable("the dataplane does not answer; try again")),
    }
}

fn require_volume(name: String) -> impl FnOnce(&mut Appliance) -> ApiResult<()> {
    move |appliance| change::find::<Volume>(appliance, &name).map(drop)
}

/// Show a volume's reservation, and the hosts that have registered
#[utoipa::path(get, path = "/api/v1/volumes/{name}/reservation", params(("name" = Name, Path)),
    responses((status = OK, body = ReservationStatus)))]
pub async fn get_reservation(reader: Reader, Path(name): Path<String>) -> ApiResult<Json<ReservationStatus>> {
    let asking = Change::new(&reader.appliance, Record::default());
    asking.call(require_volume(name.clone())).await?;
    read(&asking, name, reader.audience).await.map(Json)
}

/// Remove a volume's reservation and all its registrants. Hosts that were fenced can then write to it
#[utoipa::path(delete, path = "/api/v1/volumes/{name}/reservation", params(("name" = Name, Path)),
    responses((status = NO_CONTENT)))]
pub async fn clear_reservation(change: Change, Path(name): Path<String>) -> ApiResult<StatusCode> {
    change.decide(Volume::subject(&name), require_volume(name.clone())).await?;
    // A record that is damaged cannot be read, and is still to be cleared.
    let old = read(&change, name.clone(), Audience::Operator).await;
    if let Err(error) = &old
        && error.code() == Code::Unavailable
    {
        return Err(error.clone());
    }
    let is_cleared = change.ask(Request::ClearReservation { volume: name.clone() }).await;
    let is_cleared = is_cleared.transpose().map_err(refusal)?.is_some();
    let old = old.map(|old| change::fields_of(&old)).unwrap_or_default();
    change.record.note(Difference::new("reservation", &name, Some(old), None));
    change.observe().await;
    if is_cleared {
        log::info!("the admin API cleared the reservation of volume {name}");
    }
    Ok(change::status(is_cleared, StatusCode::NO_CONTENT))
}
