package peers;

import com.zaxxer.hikari.HikariDataSource;
import java.io.BufferedReader;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.util.Objects;
import javax.net.ssl.SSLContext;
import javax.sql.DataSource;
import org.apache.hc.client5.http.impl.classic.CloseableHttpClient;
import org.apache.hc.client5.http.impl.classic.HttpClients;
import org.apache.hc.client5.http.impl.io.PoolingHttpClientConnectionManagerBuilder;
import org.apache.hc.client5.http.ssl.DefaultClientTlsStrategy;
import org.apache.hc.core5.ssl.SSLContexts;

/** What both Java peers share: settings, connections and the line protocol. */
interface Peer {
    int PAGE_SIZE = 2000;
    int CONCURRENCY = Integer.parseInt(setting("CONCURRENCY"));
    URI GATEWAY = URI.create(setting("GATEWAY_URL"));

    record Row(long id, String payload) {}

    record Result(Row row, int code, String response) {
        String status() {
            return code / 100 == 2 ? "SENT" : "FAILED";
        }
    }

    /** Returns once every row is sent and its result committed. */
    void drain() throws Exception;

    default void serve() throws Exception {
        var lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        System.out.println("ready");
        for (String line = lines.readLine(); line != null; line = lines.readLine()) {
            switch (line) {
                case "load" -> System.out.println("loaded");
                case "run" -> {
                    drain();
                    System.out.println("done");
                }
                default -> throw new IllegalArgumentException("unknown command: " + line);
            }
        }
        System.exit(0);
    }

    /** Exits, which idle pool threads would otherwise prevent. */
    static void fail(Throwable error) {
        error.printStackTrace();
        System.exit(1);
    }

    static DataSource database() {
        var url = URI.create(setting("DATABASE_URL"));
        var pool = new HikariDataSource();
        pool.setJdbcUrl("jdbc:postgresql://" + url.getHost() + ":" + url.getPort() + url.getPath());
        pool.setUsername(url.getUserInfo());
        pool.addDataSourceProperty("reWriteBatchedInserts", "true");
        return pool;
    }

    static CloseableHttpClient httpClient() throws Exception {
        var connections = PoolingHttpClientConnectionManagerBuilder.create()
                .setMaxConnTotal(CONCURRENCY)
                .setMaxConnPerRoute(CONCURRENCY);
        String authority = System.getenv("CA_FILE");
        if (authority != null) {
            connections.setTlsSocketStrategy(new DefaultClientTlsStrategy(trusting(Path.of(authority))));
        }
        // The minimal client spends nothing on cookies, redirects, authentication or compression.
        return HttpClients.createMinimal(connections.build());
    }

    private static SSLContext trusting(Path authority) throws Exception {
        var store = KeyStore.getInstance(KeyStore.getDefaultType());
        store.load(null, null);
        try (InputStream pem = Files.newInputStream(authority)) {
            store.setCertificateEntry("ca", CertificateFactory.getInstance("X.509").generateCertificate(pem));
        }
        return SSLContexts.custom().loadTrustMaterial(store, null).build();
    }

    private static String setting(String name) {
        return Objects.requireNonNull(System.getenv(name), name + " is not set");
    }
}
