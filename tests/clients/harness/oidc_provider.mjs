// Runs two OIDC providers on loopback, each with keys of its own, and prints their issuers on one line.
//
//   node oidc_provider.mjs PATH_OF_THE_OIDC_PROVIDER_MODULE
//
// A client's id is the user of its tokens, and decides their algorithm and their lifetime.

import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";

const { default: Provider } = await import(process.argv[2]);

const ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA"];
const CLIENTS = ["orders", "brief", "expired", ...ALGORITHMS];
const KEYS = [
  ["rsa", { modulusLength: 2048 }],
  ["ec", { namedCurve: "P-256" }],
  ["ec", { namedCurve: "P-384" }],
  ["ed25519", {}],
];

function configuration() {
  return {
    clients: CLIENTS.map((id) => ({
      client_id: id,
      client_secret: "client-secret",
      grant_types: ["client_credentials"],
      redirect_uris: [],
      response_types: [],
    })),
    // Both providers use the same key ids, so only the signature tells their tokens apart.
    jwks: {
      keys: KEYS.map(([type, options], index) => ({
        ...generateKeyPairSync(type, options).privateKey.export({ format: "jwk" }),
        kid: `key-${index}`,
      })),
    },
    enabledJWA: { idTokenSigningAlgValues: ALGORITHMS },
    features: {
      clientCredentials: { enabled: true },
      devInteractions: { enabled: false },
      resourceIndicators: {
        defaultResource: () => "urn:kafka",
        getResourceServerInfo: (_context, _resource, { clientId }) => ({
          scope: "",
          audience: "kafka",
          accessTokenFormat: "jwt",
          jwt: { sign: { alg: ALGORITHMS.includes(clientId) ? clientId : "RS256" } },
        }),
      },
    },
    ttl: { ClientCredentials: (_context, _token, { clientId }) => (clientId === "brief" ? 3 : 3600) },
    formats: {
      customizers: {
        jwt(_context, { clientId }, { payload }) {
          if (clientId === "expired") {
            payload.iat -= 7200;
            payload.exp -= 7200;
          }
        },
      },
    },
  };
}

async function start() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const issuer = `http://127.0.0.1:${server.address().port}`;
  server.on("request", new Provider(issuer, configuration()).callback());
  return issuer;
}

console.log(await start(), await start());
