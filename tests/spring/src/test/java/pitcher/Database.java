package pitcher;

import com.zaxxer.hikari.HikariDataSource;
import java.net.URI;
import java.net.URL;
import java.util.Objects;
import java.util.UUID;
import org.springframework.core.io.UrlResource;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.jdbc.datasource.DriverManagerDataSource;
import org.springframework.jdbc.datasource.init.ResourceDatabasePopulator;

/** A new, empty database, which is dropped on closing. */
final class Database implements AutoCloseable {
    enum Server {
        POSTGRES("postgresql", "postgres"),
        MARIADB("mariadb", "");

        /** Its name in JDBC URLs and in Spring Batch's scripts. */
        final String platform;
        final String firstDatabase;

        Server(String platform, String firstDatabase) {
            this.platform = platform;
            this.firstDatabase = firstDatabase;
        }
    }

    final HikariDataSource pool = new HikariDataSource();
    final JdbcTemplate sql = new JdbcTemplate(pool);
    private final String name = "spring_" + UUID.randomUUID().toString().replace("-", "");
    private final Server server;
    private final URI address;

    Database(Server server) {
        this.server = server;
        address = URI.create(setting("PITCHER_TEST_" + server));
        administer("CREATE DATABASE " + name);
        pool.setJdbcUrl(jdbcUrl(name));
        pool.setMinimumIdle(0);
    }

    static String setting(String name) {
        return Objects.requireNonNull(System.getenv(name), name + " is not set");
    }

    /** As pitcher spells it. */
    String url() {
        return address.resolve("/" + name).toString();
    }

    /** Where a jar of Spring Batch has its schema for this server. */
    String springScript() {
        return "org/springframework/batch/core/schema-" + server.platform + ".sql";
    }

    void run(URL script) {
        new ResourceDatabasePopulator(new UrlResource(script)).execute(pool);
    }

    @Override
    public void close() {
        pool.close();
        administer("DROP DATABASE " + name + (server == Server.POSTGRES ? " WITH (FORCE)" : ""));
    }

    private void administer(String statement) {
        new JdbcTemplate(new DriverManagerDataSource(jdbcUrl(server.firstDatabase))).execute(statement);
    }

    private String jdbcUrl(String database) {
        String login = address.getRawUserInfo().replaceFirst(":", "&password=");
        return "jdbc:%s://%s:%d/%s?user=%s"
                .formatted(server.platform, address.getHost(), address.getPort(), database, login);
    }
}
