// Runs the commands of harness/guests.py with the franz-go client. Its settings have librdkafka's names.
package main

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

const deadline = time.Minute

type settings map[string]string

func main() {
	input := bufio.NewScanner(os.Stdin)
	for input.Scan() {
		words := strings.Split(input.Text(), " ")
		ctx, cancel := context.WithTimeout(context.Background(), deadline)
		var err error
		switch words[0] {
		case "send":
			err = readSettings(words[1]).send(ctx, words[2], words[3:])
		case "receive":
			err = readSettings(words[1]).receive(ctx, words[2], must(strconv.Atoi(words[3])))
		default:
			log.Fatalf("unknown command: %s", words[0])
		}
		cancel()
		if refusal, ok := errors.AsType[*kerr.Error](err); ok {
			fmt.Println("refused", refusal.Message)
		} else if err != nil {
			log.Fatal(err)
		}
		fmt.Println("done")
	}
}

func readSettings(path string) settings {
	s := settings{}
	for line := range strings.SplitSeq(string(must(os.ReadFile(path))), "\n") {
		name, value, _ := strings.Cut(line, "=")
		s[name] = value
	}
	return s
}

func (s settings) connect(options ...kgo.Opt) *kgo.Client {
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(must(os.ReadFile(s["ssl.ca.location"])))
	if certificate := s["ssl.certificate.location"]; certificate != "" {
		config.Certificates = []tls.Certificate{must(tls.LoadX509KeyPair(certificate, s["ssl.key.location"]))}
	}
	login := scram.Auth{User: s["sasl.username"], Pass: s["sasl.password"]}
	switch s["sasl.mechanism"] {
	case "PLAIN":
		options = append(options, kgo.SASL(plain.Auth{User: login.User, Pass: login.Pass}.AsMechanism()))
	case "SCRAM-SHA-256":
		options = append(options, kgo.SASL(login.AsSha256Mechanism()))
	case "SCRAM-SHA-512":
		options = append(options, kgo.SASL(login.AsSha512Mechanism()))
	case "OAUTHBEARER":
		options = append(options, kgo.SASL(oauth.Oauth(s.token)))
	}
	return must(kgo.NewClient(append(options, kgo.SeedBrokers(s["bootstrap.servers"]), kgo.DialTLSConfig(config))...))
}

func (s settings) send(ctx context.Context, topic string, values []string) error {
	options := []kgo.Opt{kgo.DefaultProduceTopic(topic), kgo.RecordPartitioner(kgo.ManualPartitioner())}
	id, isTransactional := s["transactional.id"]
	if isTransactional {
		options = append(options, kgo.TransactionalID(id))
	}
	client := s.connect(options...)
	defer client.Close()
	// Ping first, because a producer would retry a failed login for ever.
	if err := client.Ping(ctx); err != nil {
		return err
	}
	if isTransactional {
		if err := client.BeginTransaction(); err != nil {
			return err
		}
	}
	for _, value := range values {
		if err := client.ProduceSync(ctx, kgo.StringRecord(value)).FirstErr(); err != nil {
			return err
		}
	}
	if isTransactional {
		return client.EndTransaction(ctx, kgo.TryCommit)
	}
	return nil
}

func (s settings) receive(ctx context.Context, topic string, count int) error {
	client := s.connect(
		kgo.ConsumeTopics(topic),
		kgo.ConsumerGroup(s["group.id"]),
		kgo.DisableAutoCommit(),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()),
	)
	defer client.Close()
	for read := 0; read < count; {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return err
		}
		fetches.EachRecord(func(record *kgo.Record) { fmt.Println("value", string(record.Value)) })
		read += fetches.NumRecords()
	}
	return client.CommitUncommittedOffsets(ctx)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return value
}
