//! How the admin API's OpenAPI document describes the values that read themselves.

use utoipa::openapi::RefOr;
use utoipa::openapi::schema::{AnyOfBuilder, ArrayBuilder, ObjectBuilder, Schema, Type};

use crate::values::{describe, words_schema};
use crate::{
    BucketName, Cores, Hosts, Labels, Model, NSID_MAX, Name, Namespace, Nguid, Nqn, Serial, Size, Target,
};

fn text(pattern: &str) -> ObjectBuilder {
    ObjectBuilder::new().schema_type(Type::String).pattern(Some(pattern))
}

fn integer(least: u32) -> ObjectBuilder {
    ObjectBuilder::new().schema_type(Type::Integer).minimum(Some(least))
}

fn either(one: impl Into<RefOr<Schema>>, other: impl Into<RefOr<Schema>>) -> Schema {
    Schema::AnyOf(AnyOfBuilder::new().item(one).item(other).build())
}

describe! {
    Name => text("^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$");
    BucketName => text("^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$");
    Target => text(r"^([a-z0-9][a-z0-9.-]{1,61}[a-z0-9]|([a-z0-9][a-z0-9.-]{0,62})?\*)(/[^*]*\*)?$");
    Nqn => text(r"^\S+$").max_length(Some(223));
    Serial => text("^[!-~]{1,20}$");
    Labels => ObjectBuilder::new()
        .property_names(Some(text("^[A-Za-z0-9][A-Za-z0-9._/-]{0,127}$")))
        .additional_properties(Some(ObjectBuilder::new().schema_type(Type::String).max_length(Some(256))));
    Model => text("^[!-~]([ -~]{0,38}[!-~])?$");
    Nguid => text("^([0-9A-Fa-f]{32}|none)$");
    Size => either(integer(0), text("^[0-9]+ ?(B|[KMGTP](iB)?)?$"));
    Cores => either(ArrayBuilder::new().items(integer(0)), text("^[0-9]+([,-][0-9]+)*$"));
    Hosts => either(words_schema(&["any"]), ArrayBuilder::new().items(Nqn::schema()));
    Namespace => either(
        Name::schema(),
        ObjectBuilder::new()
            .property("name", Name::schema())
            .required("name")
            .property("nsid", integer(1).maximum(Some(NSID_MAX)))
            .property("read_only", ObjectBuilder::new().schema_type(Type::Boolean)),
    );
}
