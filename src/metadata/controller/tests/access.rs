//! Tests of the limits on ACLs, users and quotas, and that an operation which changes nothing adds no record.

use std::sync::Arc;

use bytes::Bytes;

use super::*;
use crate::protocol::wire::*;
use crate::security::acl::{ANY, Acl, MAX_ACLS};
use crate::security::quotas::{Entity, MAX_QUOTA_ENTITIES, Name, QuotaKind};
use crate::security::users::MAX_USERS;

const OVER_LIMIT: ErrorCode = ErrorCode::POLICY_VIOLATION;

fn create_acls(image: &mut Image, numbers: impl Iterator<Item = usize>) -> Vec<ErrorCode> {
    let acl = |number| Acl {
        name: format!("t{number}"),
        principal: "User:a".into(),
        host: "*".into(),
        ..Acl::default()
    };
    let creations = numbers.map(|number| acl(number).to_wire()).collect();
    run(image, CreateAclsRequest { creations })
        .results
        .iter()
        .map(|result| result.error_code)
        .collect()
}

fn filter(name: Option<&str>, principal: &str) -> AclFilter {
    AclFilter {
        resource_type_filter: ANY,
        resource_name_filter: name.map(String::from),
        pattern_type_filter: ANY,
        principal_filter: Some(principal.into()),
        host_filter: None,
        operation: ANY,
        permission_type: ANY,
    }
}

fn set_users(image: &mut Image, numbers: impl Iterator<Item = usize>) -> Vec<ErrorCode> {
    let upsertions = numbers.map(|number| CredentialUpsertion {
        name: format!("u{number}"),
        mechanism: 1,
        iterations: 4096,
        salt: Bytes::from(vec![1]),
        salted_password: Secret(vec![2; 32]),
    });
    let request = AlterUserScramCredentialsRequest {
        deletions: vec![],
        upsertions: upsertions.collect(),
    };
    run(image, request)
        .results
        .iter()
        .map(|result| result.error_code)
        .collect()
}

fn set_quotas(image: &mut Image, numbers: impl Iterator<Item = usize>, value: f64) -> Vec<ErrorCode> {
    let entries = numbers.map(|number| QuotasToAlter {
        entity: Entity {
            user: Name::Exactly(format!("u{number}")),
            ..Entity::default()
        }
        .to_wire(),
        ops: vec![QuotaOperation {
            key: "producer_byte_rate".into(),
            value,
            remove: false,
        }],
    });
    let request = AlterClientQuotasRequest {
        entries: entries.collect(),
        validate_only: false,
    };
    run(image, request)
        .entries
        .iter()
        .map(|entry| entry.error_code)
        .collect()
}

#[test]
fn acls_are_bounded_in_all_and_in_each_request() {
    let mut image = Image::default();
    assert_eq!(create_acls(&mut image, 0..10_001), [OVER_LIMIT; 10_001]);
    for first in (0..MAX_ACLS).step_by(10_000) {
        create_acls(&mut image, first..first + 10_000);
    }
    assert_eq!(
        create_acls(&mut image, MAX_ACLS - 1..MAX_ACLS + 1),
        [ErrorCode::NONE, OVER_LIMIT]
    );

    let mut filters = vec![filter(None, "User:a"), filter(Some("t7"), "User:a")];
    filters.extend(vec![filter(None, "User:b"); 20]);
    let results = run(&mut image, DeleteAclsRequest { filters }).filter_results;
    let reason = |index: usize| results[index].error_message.as_deref().unwrap_or_default();
    assert!(
        reason(0).contains("at most 10000 ACLs") && reason(21).contains("send fewer"),
        "{results:?}"
    );
    assert_eq!(
        (results[1].matching_acls.len(), reason(20), image.acls.len()),
        (1, "", MAX_ACLS - 1)
    );
}

#[test]
fn users_and_quotas_are_bounded_but_those_that_exist_can_still_change() {
    let mut image = Image::default();
    set_users(&mut image, 0..MAX_USERS);
    assert_eq!(
        [0, MAX_USERS].map(|user| set_users(&mut image, user..=user)[0]),
        [ErrorCode::NONE, OVER_LIMIT]
    );
    set_quotas(&mut image, 0..MAX_QUOTA_ENTITIES, 1.0);
    assert_eq!(
        set_quotas(&mut image, [0, MAX_QUOTA_ENTITIES].into_iter(), 2.0),
        [ErrorCode::NONE, OVER_LIMIT]
    );
}

#[test]
fn repeating_a_change_does_not_copy_the_acls_users_or_quotas() {
    let mut image = Image::default();
    let change = |image: &mut Image| {
        [
            create_acls(image, 0..1),
            set_users(image, 0..1),
            set_quotas(image, 0..1, 5.0),
        ]
    };
    start(&mut image, 1);
    change(&mut image);
    let before = image.clone();
    assert_eq!(change(&mut image), [[ErrorCode::NONE]; 3]);
    start(&mut image, 1);
    assert!(Arc::ptr_eq(&before.acls, &image.acls));
    assert!(Arc::ptr_eq(&before.users, &image.users));
    assert!(Arc::ptr_eq(&before.quotas, &image.quotas));
}

#[test]
fn only_byte_rates_can_be_set_while_a_node_of_the_first_protocol_version_may_run() {
    let mut image = Image::default();
    let set_each_kind = |image: &mut Image| {
        QuotaKind::ALL.map(|kind| {
            let entity = vec![EntityPart {
                entity_type: if kind == QuotaKind::Connection {
                    "ip"
                } else {
                    "user"
                }
                .into(),
                entity_name: None,
            }];
            let ops = vec![QuotaOperation {
                key: kind.key().into(),
                value: 5.0,
                remove: false,
            }];
            let request = AlterClientQuotasRequest {
                entries: vec![QuotasToAlter { entity, ops }],
                validate_only: false,
            };
            run(image, request).entries[0].error_code == ErrorCode::NONE
        })
    };
    assert_eq!(set_each_kind(&mut image), [true, true, false, false, false]);
    start(&mut image, 1);
    assert_eq!(set_each_kind(&mut image), [true; 5]);

    let mut restored = Image::default();
    image
        .snapshot_records()
        .iter()
        .for_each(|record| restored.replay(record).unwrap());
    assert_eq!(restored.quotas, image.quotas);
}
