//! What the common routes need to know of each kind of resource.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use utoipa::ToSchema;

use super::ApiResult;
use super::audience::Audience;
use super::change::{self, Change};
use super::extract::{Fields, from_fields};
use super::selection::Selection;
use super::subject::Subject;
use crate::handle::Handle;
use crate::model::{Appliance, Owner, Resource};

/// A resource as it is stated, in a request or in the config file.
pub trait Kind: Clone + PartialEq + Serialize + DeserializeOwned + ToSchema + Send + Sync + 'static {
    /// What an answer says of it.
    type Status: Serialize + ToSchema + Send + 'static;
    const NOUN: &str;
    /// The field that names it.
    const KEY: &str = "name";
    /// The summaries of POST and of PATCH.
    const CREATION: &str;
    const CHANGE: &str;
    /// The fields that only an answer has. A request may repeat them, to no effect.
    const READ_ONLY: &[&str];
    /// Those that keep their values if a PUT leaves them out. The rest return to their defaults.
    const KEPT: &[&str] = &[];
    /// Those that can change, unless all can.
    const CHANGEABLE: Option<&[&str]> = None;
    /// Whether a PATCH may sometimes change the others, as [`Self::save`] or [`Self::finish`] decides.
    const IS_REDEFINABLE: bool = false;
    /// Whether a change goes on in [`Self::finish`], so that no other may come until that returns.
    const HAS_STEPS: bool = false;
    /// Whether its [facts](Subject::facts) name hosts.
    const NAMES_HOSTS: bool = false;
    /// What a list can be filtered by, besides labels.
    const FILTERS: &[&str] = &[];
    /// Whether a creation takes `?existing=true`.
    const TAKES_EXISTING: bool = false;

    /// Brings the model up to date, for a request about one of them or about all.
    fn refresh(_: &Handle, _name: Option<&str>) -> impl Future<Output = ApiResult<()>> + Send {
        async { Ok(()) }
    }

    fn stated(appliance: &Appliance, name: &str) -> ApiResult<(Self, Owner)>;

    /// Whether it is there only because something else names it, so that it can still be created.
    fn is_implied(_: &Appliance, _name: &str) -> bool {
        false
    }

    /// Whether what is saved of it names data that has left, and would take effect again if that returned.
    fn has_suspended_rights(&self, _: &Appliance) -> bool {
        false
    }

    /// An object whose fields tell it from an earlier one that was stated alike. They hold no passing state.
    fn identity(&self, _: &Appliance) -> Value {
        Value::Null
    }

    fn show(appliance: &Appliance, name: &str, audience: Audience) -> ApiResult<Self::Status>;

    /// For the answer that creates it.
    fn show_new(appliance: &Appliance, name: &str) -> ApiResult<Self::Status> {
        Self::show(appliance, name, Audience::Operator)
    }

    /// Refuses a list that could leave some out.
    fn require_known(_: &Appliance, _: &Selection) -> ApiResult<()> {
        Ok(())
    }

    fn list(appliance: &Appliance, audience: Audience, selection: &Selection) -> Vec<Self::Status>;

    /// Of a POST or a PUT.
    fn parse(fields: Fields) -> ApiResult<Self> {
        from_fields(fields)
    }

    /// What a POST or a PUT asks for. Where it says what `old` says in other words, it gets `old`'s.
    fn complete(self, _: &Appliance, _old: Option<&Self>, _: &Wish) -> ApiResult<Self> {
        Ok(self)
    }

    /// The first step, in the very call that read the old one.
    fn save(_: &mut Appliance, _: &Edit<Self>) -> ApiResult<()> {
        Ok(())
    }

    /// The other steps. Returns whether the change is in effect.
    fn finish(change: &Change, edit: Edit<Self>) -> impl Future<Output = ApiResult<bool>> + Send {
        async move { Ok(Self::settle(change, &edit.new.key()).await) }
    }

    /// Waits until it is in effect as it is stated, and returns whether it is.
    fn settle(change: &Change, _name: &str) -> impl Future<Output = bool> + Send {
        change.settle()
    }

    fn key(&self) -> String {
        change::fields_of(self)[Self::KEY].as_str().unwrap_or_default().to_owned()
    }

    fn subject(name: &str) -> Subject {
        Subject::new(Self::NOUN, name, |appliance, name| {
            let (stated, owner) = Self::stated(appliance, name).ok()?;
            let mut facts = change::fields_of(&stated);
            facts.insert("owner".to_owned(), serde_json::json!(owner));
            if let Value::Object(identity) = stated.identity(appliance) {
                facts.extend(identity);
            }
            Some(facts)
        })
    }
}

/// [`Kind::stated`], for a table of the config.
pub fn of_config<R: Resource>(appliance: &Appliance, name: &str) -> ApiResult<(R, Owner)> {
    let found: &R = change::find(appliance, name)?;
    Ok((found.clone(), found.owner(&appliance.file)))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Post,
    Put,
    Patch,
}

/// A request to create or change a resource.
pub struct Wish {
    pub verb: Verb,
    /// Of its body, but for those in `answered`.
    pub fields: Fields,
    /// The [read-only](Kind::READ_ONLY) fields that the body has.
    pub answered: Fields,
    /// The query asks to serve data that is there already.
    pub existing: bool,
}

impl Wish {
    pub fn new(verb: Verb, fields: Fields) -> Self {
        Self { verb, fields, answered: Fields::new(), existing: false }
    }

    pub fn has(&self, field: &str) -> bool {
        self.fields.contains_key(field)
    }

    /// Whether it puts back what a GET has given.
    pub fn is_answer(&self) -> bool {
        self.verb == Verb::Put && !self.answered.is_empty()
    }
}

pub struct Edit<K> {
    pub old: Option<K>,
    pub new: K,
    pub wish: Arc<Wish>,
}
