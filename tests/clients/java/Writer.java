// A writer, as harness/writer.py describes it, with Kafka's Java client.

import java.io.IOException;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

final class Writer {
    public static void main(String[] args) throws InterruptedException {
        var inputEnded = CompletableFuture.runAsync(Writer::awaitEndOfInput);
        Map<String, Object> settings = Map.of("bootstrap.servers", args[0]);
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            for (int number = 0; !inputEnded.isDone(); number++) {
                String key = Integer.toString(number);
                producer.send(
                        new ProducerRecord<>(args[1], key, "record"),
                        (metadata, error) -> System.out.println(error == null ? key : key + " failed: " + error));
                Thread.sleep(2);
            }
        }
    }

    private static void awaitEndOfInput() {
        try {
            System.in.readAllBytes();
        } catch (IOException error) {
            error.printStackTrace();
        }
    }
}
