//go:build cluster

package main

import (
	"bytes"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	awss3 "github.com/aws/aws-sdk-go-v2/service/s3"
	"go.temporal.io/server/common/testing/freeport"

	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/s3"
	"github.com/requant-project/requant/storage/storagetest"
)

const (
	bucketURL = "s3://models"
	accessKey = "AKIATESTONLY"
	secretKey = "secret-of-the-test-bucket"
)

// objectStore is a real S3 server with one bucket. The sandbox reaches it through a proxy.
type objectStore struct {
	*s3.Store
	sandbox *sandbox
	client  *awss3.Client

	mutex sync.Mutex
	// intercept, if set, may answer a request in the server's place.
	intercept func(http.ResponseWriter, *http.Request) (answered bool)
}

func (s *sandbox) objectStore() *objectStore {
	writeFile(s.t, s.path("s3.json"), fmt.Sprintf(`{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
		"credentials": [{"accessKey": %q, "secretKey": %q}]}]}`, accessKey, secretKey))
	check(s.t, os.Mkdir(s.path("objects"), 0o777))
	endpoint, args := "", []string{
		"server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=" + s.path("objects"),
		"-master.volumeSizeLimitMB=512",
		"-volume.max=100", "-s3", "-s3.config=" + s.path("s3.json"), "-s3.port.iceberg=0",
		"-s3.localSocket=" + s.path("s3.sock"), "-filer.localSocket=" + s.path("filer.sock"),
	}
	for _, service := range []string{"master", "volume", "filer", "s3"} {
		port := freeport.MustGetFreePort()
		args = append(args, fmt.Sprintf("-%s.port=%d", service, port),
			fmt.Sprintf("-%s.port.grpc=%d", service, freeport.MustGetFreePort()))
		endpoint = fmt.Sprint("http://127.0.0.1:", port)
	}
	server := s.launch("weed", args...)
	settings := aws.Config{Region: "us-east-1", BaseEndpoint: &endpoint,
		Credentials: credentials.NewStaticCredentialsProvider(accessKey, secretKey, "")}
	o := &objectStore{Store: s3.New(settings), sandbox: s,
		client: awss3.NewFromConfig(settings, func(options *awss3.Options) { options.UsePathStyle = true })}
	server.until("take an object", func() bool {
		// the write tells whether it worked
		_, _ = o.client.CreateBucket(s.t.Context(), &awss3.CreateBucketInput{Bucket: new("models")})
		return storage.WriteFile(s.t.Context(), o, bucketURL+"/ready", []byte("ready")) == nil
	})
	forward := httputil.NewSingleHostReverseProxy(must(url.Parse(endpoint))(s.t))
	forward.ErrorHandler = func(http.ResponseWriter, *http.Request, error) {} // clients are killed on purpose
	proxy := httptest.NewServer(http.HandlerFunc(func(response http.ResponseWriter, request *http.Request) {
		o.mutex.Lock()
		answered := o.intercept != nil && o.intercept(response, request)
		o.mutex.Unlock()
		if !answered {
			forward.ServeHTTP(response, request)
		}
	}))
	s.t.Cleanup(proxy.Close)
	s.env["AWS_ENDPOINT_URL"], s.env["AWS_ACCESS_KEY_ID"], s.env["AWS_SECRET_ACCESS_KEY"] = proxy.URL, accessKey, secretKey
	return o
}

func (o *objectStore) setIntercept(intercept func(http.ResponseWriter, *http.Request) bool) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	o.intercept = intercept
}

func (o *objectStore) upload(dir, name string) string {
	t := o.sandbox.t
	check(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		return storage.WriteFile(t.Context(), o, bucketURL+"/"+name+strings.TrimPrefix(path, dir), []byte(readFile(t, path)))
	}))
	return bucketURL + "/" + name
}

// objects lists the keys under a prefix.
func (o *objectStore) objects(prefix string) (keys []string) {
	t := o.sandbox.t
	for _, object := range must(o.client.ListObjectsV2(t.Context(),
		&awss3.ListObjectsV2Input{Bucket: new("models"), Prefix: &prefix}))(t).Contents {
		keys = append(keys, *object.Key)
	}
	return keys
}

// wantSameAsLocal converts a local source too, and compares the two outputs.
func (o *objectStore) wantSameAsLocal(name string, local []string) {
	s := o.sandbox
	for _, key := range o.objects(name + "/") {
		check(s.t, os.MkdirAll(filepath.Dir(s.path("downloaded", key)), 0o777))
		writeFile(s.t, s.path("downloaded", key), string(must(storage.ReadFile(s.t.Context(), o, bucketURL+"/"+key))(s.t)))
	}
	delete(s.env, "TEMPORAL_ADDRESS")
	s.run(0, local...)
	sameOutput(s.t, local[2], s.path("downloaded", name))
	if left := o.objects("." + name + ".requant/"); len(left) > 0 {
		s.t.Errorf("the work folder still holds %v", left)
	}
}

func TestClusterS3(t *testing.T) {
	s := newSandbox(t)
	o := s.objectStore()
	t.Run("contract", func(t *testing.T) { storagetest.Run(t, o.Store, bucketURL+"/contract") })
	for _, test := range []func(*sandbox, *objectStore){copiesInParts, refusesClearly, outlastsDenials, resumesAfterKill,
		sharesOnlyTheBucket} {
		test(s, o)
		o.setIntercept(nil)
	}
}

func copiesInParts(s *sandbox, o *objectStore) {
	ctx, content := s.t.Context(), bytes.Repeat([]byte("a prime length."[:13]), 21<<20)
	check(s.t, storage.WriteFile(ctx, o, bucketURL+"/huge/from", content))
	check(s.t, o.Move(ctx, bucketURL+"/huge/from", bucketURL+"/huge/to"))
	if !bytes.Equal(must(storage.ReadFile(ctx, o, bucketURL+"/huge/to"))(s.t), content) {
		s.t.Error("an object that was copied in parts differs")
	}
	check(s.t, o.RemoveAll(ctx, bucketURL+"/huge"))
}

func refusesClearly(s *sandbox, o *objectStore) {
	source := o.upload(sample, "refusals")
	s.run(0, "doctor", bucketURL+"/doctor").says("multipart uploads and conditional writes")
	if left := o.objects("doctor"); len(left) > 0 {
		s.t.Errorf("doctor left %v", left)
	}
	s.run(1, "inspect", bucketURL+"/nothing").says("does not exist")
	s.run(1, conversion(source, "s3://no-such-bucket/out", "bf16")...).says("no such bucket")
	s.run(1, conversion(source, source+"/inner", "bf16")...).says("overlaps")
	s.run(1, conversion(sample, source, "bf16")...).says("not empty")
	s.env["AWS_SECRET_ACCESS_KEY"] = "wrong"
	s.run(1, "inspect", source).says("AWS credentials")
	delete(s.env, "AWS_SECRET_ACCESS_KEY")
	s.run(1, "inspect", source).says("no working AWS credentials")
	s.env["AWS_SECRET_ACCESS_KEY"] = secretKey
}

// outlastsDenials denies the upload of one shard for longer than a request is tried, so that its step fails.
func outlastsDenials(s *sandbox, o *objectStore) {
	local, denials := s.plainSource("denied", 3, 1<<10), 0
	o.setIntercept(func(response http.ResponseWriter, request *http.Request) bool {
		isDenied := denials < 4 && request.Method == http.MethodPut && strings.Contains(request.URL.Path, "/00002.")
		if isDenied {
			denials++
			http.Error(response, "<Error><Code>AccessDenied</Code></Error>", http.StatusForbidden)
		}
		return isDenied
	})
	s.run(0, conversion(o.upload(local, "denied"), bucketURL+"/outlasted", "f32", oneTensorEach)...)
	if o.setIntercept(nil); denials != 4 {
		s.t.Errorf("%d requests were denied", denials)
	}
	o.wantSameAsLocal("outlasted", conversion(local, s.path("denied-f32"), "f32", oneTensorEach))
}

// resumesAfterKill kills a command in the middle of a multipart upload.
func resumesAfterKill(s *sandbox, o *objectStore) {
	local := s.plainSource("plain", 6, 5<<20)
	command := conversion(o.upload(local, "plain"), bucketURL+"/resumed", "f32", oneTensorEach)
	stalled := false
	o.setIntercept(func(response http.ResponseWriter, request *http.Request) bool {
		isStalled := strings.Contains(request.URL.Path, "/00004.") && request.URL.Query().Get("partNumber") == "2"
		if stalled = stalled || isStalled; isStalled {
			response.WriteHeader(http.StatusServiceUnavailable)
		}
		return isStalled
	})
	first := s.start(command...)
	first.until("reach the fifth shard", func() bool {
		o.mutex.Lock()
		defer o.mutex.Unlock()
		return stalled && slices.ContainsFunc(o.objects(".resumed.requant/units-"), func(key string) bool {
			return strings.HasSuffix(key, ".json")
		})
	})
	first.kill()
	if partial := o.objects("resumed/"); len(partial) > 0 {
		s.t.Errorf("an unfinished output holds %v", partial)
	}
	o.setIntercept(nil)
	s.run(0, command...).says("from an earlier run")
	o.wantSameAsLocal("resumed", conversion(local, s.path("plain-f32"), "f32", oneTensorEach))
	if uploads := must(o.client.ListMultipartUploads(s.t.Context(),
		&awss3.ListMultipartUploadsInput{Bucket: new("models")}))(s.t).Uploads; len(uploads) > 0 {
		s.t.Errorf("%d unfinished uploads are left, such as %s", len(uploads), *uploads[0].Key)
	}
}

// sharesOnlyTheBucket runs workers that may touch no folder, while a tenth of their requests get 503.
func sharesOnlyTheBucket(s *sandbox, o *objectStore) {
	source, random := o.upload(sample, "sample"), rand.New(rand.NewPCG(5, 3))
	refused, lastWrite := 0, map[string]string{}
	o.setIntercept(func(response http.ResponseWriter, request *http.Request) bool {
		if random.IntN(10) == 0 {
			refused++
			http.Error(response, "<Error><Code>SlowDown</Code></Error>", http.StatusServiceUnavailable)
			return true
		}
		if request.Method == http.MethodPut {
			lastWrite[filepath.Dir(request.URL.Path)] = filepath.Base(request.URL.Path)
		}
		return false
	})
	s.devServer()
	workers := []*process{s.start("worker", "--allow", bucketURL).says("Worker started"),
		s.start("worker", "--allow", bucketURL).says("Worker started")}
	s.run(1, conversion(source, s.path("elsewhere"), "nf4")...).says("--allow")
	check(s.t, os.Mkdir(s.path("text"), 0o777))
	writeFile(s.t, s.path("text", "prose.txt"), readFile(s.t, "../../docs/storage.md"))
	text := o.upload(s.path("text"), "text") + "/prose.txt"
	jobs := map[string][]string{
		"nf4": briefly("convert", source, bucketURL+"/nf4", "--to", "nf4", "--max-shard-size=700KB", "--text", text),
		"awq": briefly("convert", source, bucketURL+"/awq", "--to", "awq", "--calibration-samples=8", "--calibration", text),
	}
	var seen string
	for name, command := range jobs {
		id := s.submit(command...)
		seen += s.run(0, "status", "--wait", "--json", id).String() +
			s.temporal(0, "workflow", "show", "--workflow-id", id, "--detailed").String()
		o.mutex.Lock()
		if last := lastWrite["/models/"+name]; last != "config.json" || refused == 0 {
			s.t.Errorf("the last file to arrive was %q, after %d refusals", last, refused)
		}
		o.mutex.Unlock()
	}
	s.run(0, briefly("validate", source, bucketURL+"/nf4")...)
	if seen += workers[0].String() + workers[1].String(); strings.Contains(seen, secretKey) ||
		strings.Contains(seen, accessKey) || !strings.Contains(seen, text) {
		s.t.Error("a credential reached a history, a log or a report, or their payloads were not decoded")
	}
	for name, command := range jobs {
		command[1], command[2] = sample, s.path("local-"+name)
		o.wantSameAsLocal(name, command)
	}
}
