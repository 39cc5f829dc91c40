import org.testcontainers.kafka.KafkaContainer;
import org.testcontainers.utility.DockerImageName;

/**
 * Starts a KafkaContainer, prints its address, and stops it when standard input ends. The arguments are the image and
 * the parent cgroup.
 */
public class StartKafkaContainer {
    public static void main(String[] args) throws Exception {
        DockerImageName image = DockerImageName.parse(args[0]).asCompatibleSubstituteFor("apache/kafka");
        try (KafkaContainer kafka = new KafkaContainer(image)) {
            kafka.withCreateContainerCmdModifier(create -> create.getHostConfig().withCgroupParent(args[1]));
            kafka.start();
            System.out.println(kafka.getBootstrapServers());
            System.in.readAllBytes();
        }
    }
}
