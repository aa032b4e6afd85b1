//! What a POST, a PUT or a PATCH would change, as things are. Nothing here changes anything.

use std::sync::Arc;

use serde_json::Value;

use super::change::fields_of;
use super::extract::{Fields, from_fields};
use super::kind::{Edit, Kind, Verb, Wish};
use super::{ApiError, ApiResult, Code, chosen};
use crate::model::appliance::ChangeError;
use crate::model::{Appliance, Owner};

/// `None` if it is so already.
pub type Plan<K> = ApiResult<Option<Edit<K>>>;

/// Of a POST or a PUT, which take what an answer has given.
pub fn wish<K: Kind>(verb: Verb, mut fields: Fields, existing: bool) -> ApiResult<Wish> {
    chosen::restore(&mut fields)?;
    let answered = K::READ_ONLY.iter().filter_map(|field| fields.remove_entry(*field)).collect();
    Ok(Wish { verb, fields: without_null_labels(fields), answered, existing })
}

fn without_null_labels(mut fields: Fields) -> Fields {
    fields.retain(|field, value| field != "labels" || !value.is_null());
    fields
}

fn existing<K: Kind>(appliance: &Appliance, name: &str) -> ApiResult<Option<(K, Owner)>> {
    match K::stated(appliance, name) {
        Err(error) if error.code() == Code::NotFound => Ok(None),
        found => found.map(Some),
    }
}

fn declared<K: Kind>(name: &str) -> ApiError {
    ChangeError::Declared(K::NOUN, name.to_owned()).into()
}

/// The resource, if it is the API's to change.
fn own<K: Kind>(appliance: &Appliance, name: &str) -> ApiResult<K> {
    match K::stated(appliance, name)? {
        (_, Owner::File) => Err(declared::<K>(name)),
        (old, Owner::Api) => Ok(old),
    }
}

/// The first field that differs, of those that are not among `except`.
fn difference<K: Kind>(old: &K, new: &K, except: &[&str]) -> Option<String> {
    let (old, new) = (fields_of(old), fields_of(new));
    let mut fields = old.keys().chain(new.keys()).filter(|field| !except.contains(&field.as_str()));
    fields.find(|field| old.get(*field) != new.get(*field)).cloned()
}

fn require_changeable<K: Kind>(old: &K, new: &K) -> ApiResult<()> {
    match K::CHANGEABLE.and_then(|changeable| difference(old, new, changeable)) {
        Some(field) => {
            let cause = format!("{} {:?} has another {field}, which this cannot change", K::NOUN, old.key());
            Err(ApiError::refused(Code::Clash, cause).at(field))
        }
        None => Ok(()),
    }
}

pub fn post<K: Kind>(appliance: &Appliance, name: &str, wish: &Arc<Wish>) -> Plan<K> {
    let new = K::parse(wish.fields.clone())?;
    let old = match existing::<K>(appliance, name)?.filter(|_| !K::is_implied(appliance, name)) {
        None => {
            return Ok(Some(Edit {
                old: None,
                new: new.complete(appliance, None, wish)?,
                wish: wish.clone(),
            }));
        }
        Some((_, Owner::File)) => return Err(declared::<K>(name).at(K::KEY)),
        Some((old, Owner::Api)) => old,
    };
    let cause = format!("{} {name:?} exists already", K::NOUN);
    let refusal = match difference(&old, &new.complete(appliance, Some(&old), wish)?, &[]) {
        None => ApiError::refused(Code::Exists, cause),
        Some(field) => ApiError::refused(Code::Clash, format!("{cause}, and differs in its {field}")),
    };
    Err(refusal.at(K::KEY))
}

pub fn put<K: Kind>(appliance: &Appliance, name: &str, wish: &Arc<Wish>) -> Plan<K> {
    let is_made = wish.is_answer() || !K::is_implied(appliance, name);
    let (old, owner) = existing::<K>(appliance, name)?.filter(|_| is_made).unzip();
    let mut fields = wish.fields.clone();
    if fields.get(K::KEY).is_none_or(Value::is_null) {
        fields.insert(K::KEY.to_owned(), name.into());
    }
    let kept = old.iter().flat_map(fields_of).filter(|(field, _)| K::KEPT.contains(&field.as_str()));
    for (field, value) in kept {
        fields.entry(field).or_insert(value);
    }
    let new = K::parse(fields)?;
    if new.key() != name {
        return Err(ApiError::invalid(
            K::KEY,
            format!("the {} in the body is not the one in the route", K::KEY),
        ));
    }
    let new = new.complete(appliance, old.as_ref(), wish)?;
    match &old {
        Some(old) if *old == new && !old.has_suspended_rights(appliance) => return Ok(None),
        Some(old) if owner == Some(Owner::File) => {
            return Err(declared::<K>(name).at(difference(old, &new, &[]).unwrap_or_default()));
        }
        Some(old) => require_changeable(old, &new)?,
        None => {}
    }
    Ok(Some(Edit { old, new, wish: wish.clone() }))
}

/// The fields of the patch take the place of the resource's own. A null restores a field's default.
pub fn patch<K: Kind>(appliance: &Appliance, name: &str, wish: &Arc<Wish>) -> Plan<K> {
    let old: K = own(appliance, name)?;
    let mut fields = fields_of(&old);
    for (field, value) in wish.fields.clone() {
        if !value.is_null() || fields.remove(&field).is_none() {
            fields.insert(field, value);
        }
    }
    let new: K = from_fields(without_null_labels(fields))?;
    if new.key() != name {
        return Err(ApiError::invalid(K::KEY, format!("the {} cannot be changed", K::KEY)));
    }
    if !K::IS_REDEFINABLE {
        require_changeable(&old, &new)?;
    }
    Ok(Some(Edit { old: Some(old), new, wish: wish.clone() }))
}

/// For a route that changes one part of a resource.
pub fn part<K: Kind>(appliance: &Appliance, name: &str, edit: impl Fn(&mut K) -> ApiResult<()>) -> Plan<K> {
    let old: K = own(appliance, name)?;
    let mut new = old.clone();
    edit(&mut new)?;
    let wish = Arc::new(Wish::new(Verb::Patch, Fields::new()));
    Ok((new != old || old.has_suspended_rights(appliance)).then_some(Edit { old: Some(old), new, wish }))
}
