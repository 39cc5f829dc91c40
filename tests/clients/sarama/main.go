// A group member, as harness/group.py describes it, with the sarama client.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/IBM/sarama"
)

type member struct{ name string }

func (member) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (member) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (m member) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		session.MarkMessage(message, "")
		fmt.Printf("%s read %d %s-%d\n", m.name, message.Offset, message.Topic, message.Partition)
	}
	return nil
}

func main() {
	name, bootstrap, groupID, topic := os.Args[1], os.Args[2], os.Args[3], os.Args[4]
	config := sarama.NewConfig()
	config.ClientID = name
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	group, err := sarama.NewConsumerGroup([]string{bootstrap}, groupID, config)
	if err != nil {
		log.Fatal(err)
	}

	ctx, leave := context.WithCancel(context.Background())
	go func() {
		defer leave()
		_, _ = io.Copy(io.Discard, os.Stdin)
	}()
	for ctx.Err() == nil {
		if err := group.Consume(ctx, []string{topic}, member{name}); err != nil {
			log.Fatal(err)
		}
	}
	if err := group.Close(); err != nil {
		log.Fatal(err)
	}
}
