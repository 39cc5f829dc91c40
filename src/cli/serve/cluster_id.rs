//! Reads the cluster's id from `--cluster-id`, or from the `CLUSTER_ID` of Kafka's image.

use base64::Engine;
use base64::alphabet::URL_SAFE;
use base64::engine::general_purpose::{GeneralPurpose, NO_PAD};
use ring::digest::{SHA256, digest};

use super::ServeArgs;
use crate::config::{StartupSetting, Variables};
use crate::protocol::ids::Uuid;

const VARIABLE: &str = "CLUSTER_ID";
/// Like Java's decoder, this ignores the last character's four spare bits, which many hand-written ids have set.
const BASE64: GeneralPurpose = GeneralPurpose::new(&URL_SAFE, NO_PAD.with_decode_allow_trailing_bits(true));

/// Returns the id that the operator has given the cluster.
pub fn given(args: &ServeArgs, variables: &Variables) -> Option<Uuid> {
    let of_kafka = variables.get(VARIABLE).filter(|_| args.kafka_env);
    let text = args.cluster_id.as_ref().or(of_kafka)?.trim();
    if text.is_empty() {
        return None;
    }
    let id = to_uuid(text);
    if id.to_string() != text {
        tracing::warn!(
            "the cluster id {text} is not a UUID as Kafka writes one, so the cluster is known as {id}"
        );
    }
    Some(id)
}

/// Kafka takes any text as an id. Text that is not a UUID is hashed, so that every node arrives at the same id.
fn to_uuid(text: &str) -> Uuid {
    let decoded = BASE64.decode(text).ok().and_then(|bytes| bytes.try_into().ok());
    decoded
        .map(Uuid)
        .filter(|id| *id != Uuid::NONE)
        .unwrap_or_else(|| {
            let hash = digest(&SHA256, text.as_bytes());
            Uuid(*hash.as_ref().first_chunk().expect("the hash has 32 bytes"))
        })
}

/// Returns the id as `--check` prints it, if it comes from the variable. The flag is printed with the other flags.
pub fn as_setting(id: Uuid) -> StartupSetting {
    StartupSetting {
        name: "cluster.id".to_owned(),
        value: Some(id.to_string()),
        source: VARIABLE.to_owned(),
    }
}
