import java.io.File;
import java.io.FileOutputStream;
import java.security.KeyStore;

/** Gives a key in a PKCS #12 store a password of its own, which keytool refuses to do. */
public class ChangeKeyPassword {
    /** The arguments are the store, its password, the key's alias and the key's new password. */
    public static void main(String[] args) throws Exception {
        File file = new File(args[0]);
        char[] password = args[1].toCharArray();
        String alias = args[2];
        KeyStore store = KeyStore.getInstance(file, password);
        store.setKeyEntry(alias, store.getKey(alias, password), args[3].toCharArray(), store.getCertificateChain(alias));
        try (FileOutputStream out = new FileOutputStream(file)) {
            store.store(out, password);
        }
    }
}
