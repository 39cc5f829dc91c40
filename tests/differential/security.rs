//! Requests about users, ACLs and quotas. None of them is about the test's own connections.

use raudal::protocol::wire::*;

use crate::support::bytes;
use crate::world::{Step, World};

pub const STEPS: &[Step] = &[
    ("SaslHandshake", handshake),
    ("SaslAuthenticate", authenticate),
    ("CreateAcls", create_acls),
    ("CreateAcls", create_acls),
    ("DescribeAcls", describe_acls),
    ("DeleteAcls", delete_acls),
    ("AlterClientQuotas", alter_quotas),
    ("DescribeClientQuotas", describe_quotas),
    ("AlterUserScramCredentials", alter_users),
    ("DescribeUserScramCredentials", describe_users),
];

impl World {
    fn user(&mut self) -> String {
        let short = self.pick(&["u", "v"]);
        self.name(short)
    }

    /// Returns a random ACL filter, which always names a principal of this episode.
    fn acl_filter(&mut self) -> AclFilter {
        let resource_type = self.pick(&[1, 1, 2, 3]);
        let pattern_type = self.pick(&[1, 1, 2, 3, 4]);
        let operation = self.pick(&[1, 1, 2, 3]);
        AclFilter {
            resource_type_filter: self.mostly(resource_type, &[0, 99]),
            resource_name_filter: self.pick(&[None, Some(self.name("r")), Some(self.name("rs"))]),
            pattern_type_filter: self.mostly(pattern_type, &[0, 99]),
            principal_filter: Some(format!("User:{}", self.user())),
            host_filter: self.pick(&[None, None, Some("*".into())]),
            operation: self.mostly(operation, &[0, 99]),
            permission_type: self.pick(&[1, 1, 2, 3]),
        }
    }
}

fn handshake(w: &mut World) {
    w.call(&SaslHandshakeRequest {
        mechanism: "SCRAM-SHA-256".into(),
    });
}

fn authenticate(w: &mut World) {
    w.call(&SaslAuthenticateRequest::default());
}

fn create_acls(w: &mut World) {
    let resource_type = w.pick(&[2, 3, 5]);
    let short = w.pick(&["r", "rs"]);
    let pattern_type = w.pick(&[3, 4]);
    let user = w.user();
    let operation = w.pick(&[2, 3, 4, 8]);
    let permission_type = w.pick(&[2, 3]);
    let creations = vec![NewAcl {
        resource_type: w.mostly(resource_type, &[0, 1, 4, 99]),
        resource_name: w.mostly(w.name(short), &[String::new()]),
        resource_pattern_type: w.mostly(pattern_type, &[0, 1, 2]),
        principal: w.mostly(format!("User:{user}"), &[user]),
        host: w.pick(&["*", "127.0.0.9"]).into(),
        operation: w.mostly(operation, &[0, 1, 99]),
        permission_type: w.mostly(permission_type, &[0, 1]),
    }];
    w.change(&CreateAclsRequest { creations });
}

fn describe_acls(w: &mut World) {
    let filter = w.acl_filter();
    w.call(&filter);
}

fn delete_acls(w: &mut World) {
    let filters = vec![w.acl_filter()];
    w.change(&DeleteAclsRequest { filters });
}

fn alter_quotas(w: &mut World) {
    let part = |kind: &str, name: String| EntityPart {
        entity_type: kind.into(),
        entity_name: Some(name),
    };
    let user = part("user", w.user());
    let client = part("client-id", w.user());
    let entity = w.pick(&[
        vec![user.clone()],
        vec![client.clone()],
        vec![user.clone(), client],
    ]);
    let entity = w.mostly(
        entity,
        &[
            Vec::new(),
            vec![user.clone(), user],
            vec![part("planet", w.name("p"))],
        ],
    );
    // These entities take no `connection_creation_rate`, so both brokers must refuse to set that one.
    let key = w.pick(&[
        "producer_byte_rate",
        "consumer_byte_rate",
        "request_percentage",
        "controller_mutation_rate",
        "connection_creation_rate",
    ]);
    let operation = QuotaOperation {
        key: w.mostly(key, &["no_such_rate"]).into(),
        value: w.mostly(1e6, &[0.0, -1.0, 1.5]),
        remove: w.random.u8(..4) == 0,
    };
    let entries = vec![QuotasToAlter {
        entity,
        ops: vec![operation; w.mostly(1, &[2])],
    }];
    let validate_only = w.random.u8(..5) == 0;
    w.change(&AlterClientQuotasRequest {
        entries,
        validate_only,
    });
}

fn describe_quotas(w: &mut World) {
    let kind = w.pick(&["user", "client-id"]);
    let name = Some(w.user());
    let faulty = [
        (match_type::EXACT, None),
        (match_type::ANY, name.clone()),
        (9, name.clone()),
    ];
    let (match_type, _match) = w.mostly((match_type::EXACT, name), &faulty);
    let filter = QuotaFilter {
        entity_type: w.mostly(kind, &["planet", ""]).into(),
        match_type,
        _match,
    };
    let request = DescribeClientQuotasRequest {
        components: vec![filter; w.mostly(1, &[2])],
        strict: w.random.bool(),
    };
    w.call(&request);
}

fn alter_users(w: &mut World) {
    let name = w.user();
    let (mechanism, digest_bytes) = w.pick(&[(1, 32), (2, 64)]);
    let name = w.mostly(name, &[String::new()]);
    let mechanism = w.mostly(mechanism, &[0, 9]);
    let deletion = CredentialDeletion {
        name: name.clone(),
        mechanism,
    };
    let iterations = w.mostly(4096, &[4095, 100_000]);
    let salted_password = Secret(vec![1; digest_bytes]);
    let upsertion = CredentialUpsertion {
        name,
        mechanism,
        iterations,
        salt: bytes("salt"),
        salted_password,
    };
    let counts = w.pick(&[(0, 1), (0, 1), (1, 0)]);
    let (deletions, upsertions) = w.mostly(counts, &[(1, 1), (0, 2)]);
    w.change(&AlterUserScramCredentialsRequest {
        deletions: vec![deletion; deletions],
        upsertions: vec![upsertion; upsertions],
    });
}

fn describe_users(w: &mut World) {
    let named = vec![UserName { name: w.user() }; w.mostly(1, &[2])];
    let users = w.pick(&[None, Some(named)]);
    w.call(&DescribeUserScramCredentialsRequest { users });
}
