// Gets the access token for an OAUTHBEARER login.

package main

import (
	"context"
	"encoding/json"
	"net/http"
	"os"
	"strings"

	"github.com/twmb/franz-go/pkg/sasl/oauth"
)

// token reads a token from a `file:` URL, or gets a new one from the provider with the client's credentials.
func (s settings) token(ctx context.Context) (oauth.Auth, error) {
	url := s["sasl.oauthbearer.token.endpoint.url"]
	if path, isFile := strings.CutPrefix(url, "file:"); isFile {
		return oauth.Auth{Token: string(must(os.ReadFile(path)))}, nil
	}
	form := strings.NewReader("grant_type=client_credentials")
	request := must(http.NewRequestWithContext(ctx, http.MethodPost, url, form))
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	request.SetBasicAuth(s["sasl.oauthbearer.client.id"], s["sasl.oauthbearer.client.secret"])
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return oauth.Auth{}, err
	}
	defer response.Body.Close()
	var answer struct {
		Token string `json:"access_token"`
	}
	err = json.NewDecoder(response.Body).Decode(&answer)
	return oauth.Auth{Token: answer.Token}, err
}
