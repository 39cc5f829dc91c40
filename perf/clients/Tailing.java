// Four keyed producers and three consumer groups that follow them, all with the Java client's default settings.
//
//   Tailing BOOTSTRAP TOPIC PARTITIONS RECORDS
//
// The producers send RECORDS to warm this JVM up, and then as many again. The program prints a report before and after
// the second part, and each time waits for a line of input, so that the harness can read the broker's CPU time.

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.LongSerializer;

final class Tailing {
    private static final int PRODUCERS = 4;
    private static final int GROUPS = 3;
    private static final byte[] VALUE = new byte[1000];
    private static final Duration DEADLINE = Duration.ofSeconds(120);

    private final String topic;
    private final List<KafkaProducer<Long, byte[]>> producers = new ArrayList<>();
    private final List<AtomicLong> receivedByGroup = new ArrayList<>();
    private final CountDownLatch unreadyGroups = new CountDownLatch(GROUPS);
    private long sent;

    public static void main(String[] args) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error));
        var bootstrap = args[0];
        var topic = args[1];
        int partitions = Integer.parseInt(args[2]);
        long recordsEach = Long.parseLong(args[3]) / PRODUCERS;
        try (var admin = Admin.create(Map.<String, Object>of("bootstrap.servers", bootstrap))) {
            var created = new NewTopic(topic, Optional.of(partitions), Optional.empty());
            admin.createTopics(List.of(created)).all().get();
        }
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        var clients = new Tailing(bootstrap, topic);
        clients.sendAndReceive(recordsEach);
        System.out.println("{}");
        input.readLine();
        long beganNs = System.nanoTime();
        clients.sendAndReceive(recordsEach);
        double durationS = (System.nanoTime() - beganNs) / 1e9;
        System.out.println("{\"records\": " + recordsEach * PRODUCERS + ", \"duration_s\": " + durationS + "}");
        input.readLine();
        System.exit(0);
    }

    private Tailing(String bootstrap, String topic) throws InterruptedException {
        this.topic = topic;
        for (int group = 0; group < GROUPS; group++) {
            var received = new AtomicLong();
            receivedByGroup.add(received);
            // Each run has new groups, because Kafka would wait for the members of an earlier run.
            var groupId = topic + "-" + ProcessHandle.current().pid() + "-" + group;
            new Thread(() -> consume(bootstrap, groupId, received)).start();
        }
        if (!unreadyGroups.await(DEADLINE.toSeconds(), TimeUnit.SECONDS)) {
            fail(new IllegalStateException("a group got no partitions"));
        }
        Map<String, Object> settings = Map.of("bootstrap.servers", bootstrap);
        for (int producer = 0; producer < PRODUCERS; producer++) {
            producers.add(new KafkaProducer<>(settings, new LongSerializer(), new ByteArraySerializer()));
        }
    }

    private void consume(String bootstrap, String groupId, AtomicLong received) {
        Map<String, Object> settings = Map.of("bootstrap.servers", bootstrap, "group.id", groupId);
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.subscribe(List.of(topic));
            while (consumer.assignment().isEmpty()) {
                consumer.poll(Duration.ofMillis(100));
            }
            // A new group starts at the log's end, so it must have found that end before the first record is sent.
            consumer.assignment().forEach(consumer::position);
            unreadyGroups.countDown();
            while (true) {
                received.addAndGet(consumer.poll(Duration.ofSeconds(1)).count());
            }
        }
    }

    /** Has each producer send this many records, and waits until each group has received exactly what was sent. */
    private void sendAndReceive(long recordsEach) throws InterruptedException {
        var senders = producers.stream().map(producer -> new Thread(() -> send(producer, recordsEach))).toList();
        senders.forEach(Thread::start);
        for (var sender : senders) {
            sender.join();
        }
        sent += recordsEach * PRODUCERS;
        long deadlineNs = System.nanoTime() + DEADLINE.toNanos();
        for (var received : receivedByGroup) {
            while (received.get() < sent && System.nanoTime() < deadlineNs) {
                Thread.sleep(10);
            }
            if (received.get() != sent) {
                fail(new IllegalStateException("a group received " + received + " of " + sent + " records"));
            }
        }
    }

    private void send(KafkaProducer<Long, byte[]> producer, long records) {
        for (long record = 0; record < records; record++) {
            producer.send(new ProducerRecord<>(topic, ThreadLocalRandom.current().nextLong(), VALUE), (at, error) -> {
                if (error != null) {
                    fail(error);
                }
            });
        }
        producer.flush();
    }

    private static void fail(Throwable error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }
}
