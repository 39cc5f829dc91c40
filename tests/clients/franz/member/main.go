// A group member, as harness/group.py describes it, with the franz-go client.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/twmb/franz-go/pkg/kgo"
)

func main() {
	name, bootstrap, group, topic := os.Args[1], os.Args[2], os.Args[3], os.Args[4]
	client, err := kgo.NewClient(
		kgo.ClientID(name),
		kgo.SeedBrokers(bootstrap),
		kgo.ConsumerGroup(group),
		kgo.ConsumeTopics(topic),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)),
	)
	if err != nil {
		log.Fatal(err)
	}
	go consume(client, name)

	_, _ = io.Copy(io.Discard, os.Stdin)
	if err := client.CommitUncommittedOffsets(context.Background()); err != nil {
		log.Fatal(err)
	}
	client.Close()
}

func consume(client *kgo.Client, name string) {
	for {
		fetches := client.PollFetches(context.Background())
		if fetches.IsClientClosed() {
			return
		}
		if err := fetches.Err(); err != nil {
			log.Fatal(err)
		}
		for _, record := range fetches.Records() {
			fmt.Printf("%s read %d %s-%d\n", name, record.Offset, record.Topic, record.Partition)
		}
	}
}
