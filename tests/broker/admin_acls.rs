//! CreateAcls, DescribeAcls and DeleteAcls.

use raudal::protocol::wire::*;
use raudal::security::acl::{ANY, Acl, MATCH, Operation, PatternType, Permission, ResourceType};

use crate::support::*;

/// The flags that turn ACLs on and let the tests' anonymous connections manage them.
pub const OPEN_ACLS: [&str; 2] = ["--acls", "--superuser=ANONYMOUS"];

pub fn node_with_acls() -> Node {
    Node::start(2, &[&quick_group_flags(&[])[..], &OPEN_ACLS].concat())
}

pub fn acl(pattern_type: PatternType, name: &str) -> Acl {
    let name = name.into();
    let principal = "User:ann".into();
    let host = "*".into();
    let resource_type = ResourceType::Topic;
    let operation = Operation::Read;
    let permission = Permission::Allow;
    Acl {
        resource_type,
        pattern_type,
        name,
        principal,
        host,
        operation,
        permission,
    }
}

fn filter(pattern_type_filter: i8, name: Option<&str>) -> AclFilter {
    AclFilter {
        resource_type_filter: ANY,
        resource_name_filter: name.map(String::from),
        pattern_type_filter,
        principal_filter: None,
        host_filter: None,
        operation: ANY,
        permission_type: ANY,
    }
}

pub fn create(connection: &mut Connection, acls: &[Acl]) {
    let request = CreateAclsRequest {
        creations: acls.iter().map(Acl::to_wire).collect(),
    };
    assert_eq!(
        connection.call(&request).results,
        vec![CreatedAcl::default(); acls.len()]
    );
}

/// Returns the name of each ACL that the filter selects, sorted. The name of a prefixed ACL ends in `+`.
fn names(connection: &mut Connection, filter: &AclFilter) -> String {
    let response = connection.call(filter);
    assert_eq!(response.error_code, ErrorCode::NONE);
    let mut names = Vec::new();
    for resource in response.resources {
        let mark = if resource.pattern_type == PatternType::Prefixed.code() {
            "+"
        } else {
            ""
        };
        names.extend(
            resource
                .acls
                .iter()
                .map(|_| format!("{}{mark}", resource.resource_name)),
        );
    }
    names.sort();
    names.join(" ")
}

#[test]
fn an_acl_is_created_once_described_on_every_shard_and_deleted_in_every_version() {
    let node = node_with_acls();
    let mut first = node.connect();
    let mut second = node.connect_to(node.brokers[1].0);
    for version in CreateAclsRequest::VERSIONS {
        let creations = vec![acl(PatternType::Prefixed, "t").to_wire(); 2];
        assert_eq!(
            first.call_in(version, &CreateAclsRequest { creations }).results,
            vec![CreatedAcl::default(); 2]
        );
        let acls = vec![DescribedAcl {
            principal: "User:ann".into(),
            host: "*".into(),
            operation: 3,
            permission_type: 3,
        }];
        let expected = ResourceAcls {
            resource_type: 2,
            resource_name: "t".into(),
            pattern_type: 4,
            acls,
        };
        assert_eq!(second.call_in(version, &filter(ANY, None)).resources, [expected]);

        let filters = vec![
            filter(ANY, None),
            filter(MATCH, Some("tea")),
            filter(ANY, Some("tea")),
        ];
        let results = second
            .call_in(version, &DeleteAclsRequest { filters })
            .filter_results;
        assert_eq!(
            Vec::from_iter(results.iter().map(|result| result.matching_acls.len())),
            [1, 1, 0]
        );
        let deleted = &results[0].matching_acls[0];
        assert_eq!(
            (&*deleted.resource_name, deleted.pattern_type, &*deleted.principal),
            ("t", 4, "User:ann")
        );
        assert_eq!(names(&mut first, &filter(ANY, None)), "");
    }
}

#[test]
fn filters_select_by_each_field_and_match_finds_what_covers_a_name() {
    use PatternType::{Literal, Prefixed};
    let node = node_with_acls();
    let connection = &mut node.connect();
    let acls = [
        acl(Literal, "pay"),
        acl(Prefixed, "pay"),
        acl(Prefixed, "payroll"),
        Acl {
            principal: "User:*".into(),
            ..acl(Prefixed, "p")
        },
        Acl {
            host: "10.0.0.0/8".into(),
            operation: Operation::All,
            ..acl(Literal, "*")
        },
        Acl {
            resource_type: ResourceType::Group,
            permission: Permission::Deny,
            ..acl(Literal, "g")
        },
    ];
    create(connection, &acls);
    let all = filter(ANY, None);
    for (filter, expected) in [
        (filter(MATCH, None), "* g p+ pay pay+ payroll+"),
        (filter(Prefixed.code(), None), "p+ pay+ payroll+"),
        (filter(ANY, Some("pay")), "pay pay+"),
        (filter(Literal.code(), Some("pay")), "pay"),
        (filter(MATCH, Some("pay")), "* p+ pay pay+"),
        (filter(MATCH, Some("payment")), "* p+ pay+"),
        (filter(MATCH, Some("*")), "*"),
        (
            AclFilter {
                resource_type_filter: ResourceType::Group.code(),
                ..all.clone()
            },
            "g",
        ),
        (
            AclFilter {
                principal_filter: Some("User:*".into()),
                ..all.clone()
            },
            "p+",
        ),
        (
            AclFilter {
                host_filter: Some("10.0.0.0/8".into()),
                ..all.clone()
            },
            "*",
        ),
        (
            AclFilter {
                operation: Operation::All.code(),
                ..all.clone()
            },
            "*",
        ),
        (
            AclFilter {
                permission_type: Permission::Deny.code(),
                ..all
            },
            "g",
        ),
    ] {
        assert_eq!(names(connection, &filter), expected, "{filter:?}");
    }
}

#[test]
fn a_bad_acl_or_filter_is_refused_with_its_cause_and_the_others_take_effect() {
    let node = node_with_acls();
    let connection = &mut node.connect();
    let good = acl(PatternType::Literal, "t").to_wire();
    let bad = [
        (
            NewAcl {
                resource_type: ANY,
                ..good.clone()
            },
            "resource type",
        ),
        (
            NewAcl {
                resource_pattern_type: MATCH,
                ..good.clone()
            },
            "pattern type",
        ),
        (
            NewAcl {
                operation: 99,
                ..good.clone()
            },
            "operation",
        ),
        (
            NewAcl {
                permission_type: 0,
                ..good.clone()
            },
            "permission",
        ),
        (
            NewAcl {
                resource_name: String::new(),
                ..good.clone()
            },
            "resource name",
        ),
        (
            NewAcl {
                resource_name: "x".repeat(513),
                ..good.clone()
            },
            "512 bytes",
        ),
        (
            NewAcl {
                resource_type: ResourceType::Cluster.code(),
                ..good.clone()
            },
            "kafka-cluster",
        ),
        (
            NewAcl {
                principal: "ann".into(),
                ..good.clone()
            },
            "User:ann",
        ),
        (
            NewAcl {
                host: String::new(),
                ..good.clone()
            },
            "host",
        ),
        (
            NewAcl {
                host: "10.0.0.0/33".into(),
                ..good.clone()
            },
            "CIDR",
        ),
    ];
    let creations = bad.iter().map(|(acl, _)| acl.clone()).chain([good]).collect();
    let results = connection.call(&CreateAclsRequest { creations }).results;
    for ((_, cause), result) in bad.iter().zip(&results) {
        assert_eq!(result.error_code, ErrorCode::INVALID_REQUEST, "{cause}");
        assert!(
            result.error_message.as_ref().unwrap().contains(cause),
            "{result:?}"
        );
    }

    let unknown = AclFilter {
        operation: 0,
        ..filter(ANY, None)
    };
    assert_eq!(connection.call(&unknown).error_code, ErrorCode::INVALID_REQUEST);
    let deleted = connection.call(&DeleteAclsRequest {
        filters: vec![unknown, filter(0, None)],
    });
    assert!(
        deleted
            .filter_results
            .iter()
            .all(|result| result.error_code == ErrorCode::INVALID_REQUEST)
    );
    assert_eq!(names(connection, &filter(ANY, None)), "t");
}
