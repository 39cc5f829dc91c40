<!-- Names the release of Testcontainers that scripts/test-image downloads. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>raudal</groupId>
  <artifactId>testcontainers-test</artifactId>
  <version>0</version>
  <dependencies>
    <dependency>
      <groupId>org.testcontainers</groupId>
      <artifactId>testcontainers-kafka</artifactId>
      <version>2.0.3</version>
    </dependency>
  </dependencies>
</project>
