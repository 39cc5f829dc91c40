//! AlterClientQuotas and DescribeClientQuotas.

use raudal::protocol::wire::match_type::{ANY, DEFAULT, EXACT};
use raudal::protocol::wire::*;

use crate::support::*;

const PRODUCE: &str = "producer_byte_rate";
const FETCH: &str = "consumer_byte_rate";
const CONNECTIONS: &str = "connection_creation_rate";

/// Returns the quota changes for one entity, which is written like `user=ann client-id`. A type without a name means
/// that type's default entity. A value of `None` removes the quota.
fn entry(entity: &str, changes: &[(&str, Option<f64>)]) -> QuotasToAlter {
    let part = |word: &str| {
        let (entity_type, name) = word
            .split_once('=')
            .map_or((word, None), |(kind, name)| (kind, Some(name)));
        EntityPart {
            entity_type: entity_type.into(),
            entity_name: name.map(String::from),
        }
    };
    let operation = |&(key, value): &(&str, Option<f64>)| QuotaOperation {
        key: key.into(),
        value: value.unwrap_or_default(),
        remove: value.is_none(),
    };
    QuotasToAlter {
        entity: entity.split_whitespace().map(part).collect(),
        ops: changes.iter().map(operation).collect(),
    }
}

fn alter(connection: &mut Connection, entries: &[QuotasToAlter]) -> Vec<ErrorCode> {
    let response = connection.call(&AlterClientQuotasRequest {
        entries: entries.into(),
        validate_only: false,
    });
    response.entries.iter().map(|entry| entry.error_code).collect()
}

/// Returns the rates that the filter selects, sorted.
fn rates(
    connection: &mut Connection,
    filters: &[(&str, i8, Option<&str>)],
    strict: bool,
) -> Result<Vec<u64>, ErrorCode> {
    let components = filters
        .iter()
        .map(|&(entity_type, match_type, name)| QuotaFilter {
            entity_type: entity_type.into(),
            match_type,
            _match: name.map(String::from),
        });
    let response = connection.call(&DescribeClientQuotasRequest {
        components: components.collect(),
        strict,
    });
    let values = response
        .entries
        .ok_or(response.error_code)?
        .into_iter()
        .flat_map(|entry| entry.values);
    let mut rates = Vec::from_iter(values.map(|value| value.value as u64));
    rates.sort();
    Ok(rates)
}

#[test]
fn quotas_are_set_described_and_removed_in_every_version() {
    let node = Node::start(2, &[]);
    let first = &mut node.connect();
    let second = &mut node.connect_to(node.brokers[1].0);
    for version in AlterClientQuotasRequest::VERSIONS {
        let set = entry("user=ann client-id", &[(PRODUCE, Some(1e10)), (FETCH, Some(2.0))]);
        for validate_only in [true, false] {
            assert_eq!(rates(second, &[], false), Ok(vec![]));
            let response = first.call_in(
                version,
                &AlterClientQuotasRequest {
                    entries: vec![set.clone()],
                    validate_only,
                },
            );
            assert_eq!(
                response.entries,
                [AlteredQuotas {
                    entity: set.entity.clone(),
                    ..Default::default()
                }]
            );
        }
        alter(
            first,
            &[entry(
                "client-id user=ann",
                &[(FETCH, None), ("request_percentage", None)],
            )],
        );
        let values = vec![QuotaValue {
            key: PRODUCE.into(),
            value: 1e10,
        }];
        let described = second.call_in(version, &DescribeClientQuotasRequest::default());
        assert_eq!(
            described.entries.unwrap(),
            [DescribedQuotas {
                entity: set.entity,
                values
            }]
        );
        alter(first, &[entry("user=ann client-id", &[(PRODUCE, None)])]);
    }
    assert_eq!(
        second.call(&DescribeClientQuotasRequest::default()).entries,
        Some(vec![])
    );
}

#[test]
fn filters_select_entities_by_name_default_or_type() {
    let node = Node::start(1, &[]);
    let connection = &mut node.connect();
    let entities = [
        "user=ann",
        "user",
        "user=ann client-id=app",
        "user=bob client-id",
        "client-id=app",
    ];
    let entries = (1..)
        .zip(entities)
        .map(|(rate, entity)| entry(entity, &[(FETCH, Some(f64::from(rate)))]));
    assert_eq!(alter(connection, &Vec::from_iter(entries)), [ErrorCode::NONE; 5]);
    for (filters, strict, expected) in [
        (vec![], false, Ok(vec![1, 2, 3, 4, 5])),
        (vec![], true, Ok(vec![])),
        (vec![("user", EXACT, Some("ann"))], false, Ok(vec![1, 3])),
        (vec![("user", EXACT, Some("ann"))], true, Ok(vec![1])),
        (vec![("user", ANY, None)], true, Ok(vec![1, 2])),
        (vec![("client-id", DEFAULT, None)], false, Ok(vec![4])),
        (
            vec![("client-id", EXACT, Some("app")), ("user", ANY, None)],
            true,
            Ok(vec![3]),
        ),
        (vec![("ip", ANY, None)], false, Ok(vec![])),
        (
            vec![("ip", ANY, None), ("user", ANY, None)],
            false,
            Err(ErrorCode::INVALID_REQUEST),
        ),
        (
            vec![("user", ANY, None), ("user", ANY, None)],
            false,
            Err(ErrorCode::INVALID_REQUEST),
        ),
        (
            vec![("user", EXACT, None)],
            false,
            Err(ErrorCode::INVALID_REQUEST),
        ),
        (vec![("user", 3, None)], false, Err(ErrorCode::INVALID_REQUEST)),
        (
            vec![("rack", ANY, None)],
            false,
            Err(ErrorCode::UNSUPPORTED_VERSION),
        ),
    ] {
        assert_eq!(
            rates(connection, &filters, strict),
            expected,
            "{filters:?}, strict: {strict}"
        );
    }
}

#[test]
fn an_address_is_found_in_any_spelling_and_every_kind_of_quota_outlasts_a_restart() {
    let mut node = Node::start(1, &[]);
    let entries = [
        entry("ip=2001:DB8:0:0:0:0:0:1", &[(CONNECTIONS, Some(1.0))]),
        entry("ip", &[(CONNECTIONS, Some(200.0))]),
        entry(
            "user=ann",
            &[
                ("request_percentage", Some(30.0)),
                ("controller_mutation_rate", Some(4.0)),
            ],
        ),
    ];
    assert_eq!(alter(&mut node.connect(), &entries), [ErrorCode::NONE; 3]);
    node.restart(Stop::Kill);
    let connection = &mut node.connect();
    assert_eq!(rates(connection, &[], false), Ok(vec![1, 4, 30, 200]));
    assert_eq!(
        rates(connection, &[("ip", EXACT, Some("[2001:db8::0:1]"))], true),
        Ok(vec![1])
    );
    assert_eq!(rates(connection, &[("ip", DEFAULT, None)], true), Ok(vec![200]));
    alter(connection, &[entry("ip=2001:db8::1", &[(CONNECTIONS, None)])]);
    assert_eq!(rates(connection, &[("ip", ANY, None)], true), Ok(vec![200]));
}

#[test]
fn a_bad_quota_is_refused_with_its_cause_and_leaves_its_entity_as_it_was() {
    let node = Node::start(1, &[]);
    let connection = &mut node.connect();
    let good = (PRODUCE, Some(1.0));
    let bad_rates = [0.0, -1.0, 1.5, f64::NAN, f64::INFINITY, 1e19];
    let bad = [
        (entry("", &[good]), "neither"),
        (entry("user=", &[good]), "512 bytes"),
        (
            entry(&format!("client-id={}", "x".repeat(513)), &[good]),
            "512 bytes",
        ),
        (entry("user=a user=b", &[good]), "more than once"),
        (entry("rack=a", &[good]), "not for 'rack'"),
        (entry("ip=10.0.0.1", &[good]), "only for a user or a client-id"),
        (entry("user", &[(CONNECTIONS, Some(1.0))]), "only for an ip"),
        (
            entry("ip user", &[(CONNECTIONS, Some(1.0))]),
            "cannot be combined",
        ),
        (
            entry("ip=10.0.0.0/8", &[(CONNECTIONS, Some(1.0))]),
            "an IP address",
        ),
        (entry("ip", &[(CONNECTIONS, Some(1.5))]), "whole number"),
        (entry("ip", &[(CONNECTIONS, Some(3e9))]), "2147483647"),
        (
            entry("user", &[("controller_mutation_rate", Some(f64::NAN))]),
            "above 0",
        ),
        (entry("user", &[good, good]), "more than once"),
        (
            entry("user", &[good, ("request_percentage", Some(0.0))]),
            "above 0",
        ),
        (
            entry("user", &[good, ("producer_rate", None)]),
            "'producer_rate' is not supported",
        ),
    ];
    let bad_rates = bad_rates.map(|rate| (entry("user", &[good, (FETCH, Some(rate))]), "whole number"));
    for (entry, cause) in bad.into_iter().chain(bad_rates) {
        let request = AlterClientQuotasRequest {
            entries: vec![entry],
            validate_only: false,
        };
        let refused = connection.call(&request).entries.remove(0);
        assert_eq!(refused.error_code, ErrorCode::INVALID_REQUEST, "{request:?}");
        assert!(
            refused.error_message.as_ref().unwrap().contains(cause),
            "{refused:?}"
        );
    }
    assert_eq!(
        alter(connection, &vec![entry("user", &[good]); 2]),
        [ErrorCode::INVALID_REQUEST; 2]
    );
    assert_eq!(rates(connection, &[], false), Ok(vec![]));
}
